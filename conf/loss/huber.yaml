# Squared up to `delta`, and absolute beyond it.
_target_: torch.nn.HuberLoss
delta: 1.0
