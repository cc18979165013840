# The mean absolute error.
_target_: torch.nn.L1Loss
