# The mean squared error, which regression uses by default.
_target_: torch.nn.MSELoss
