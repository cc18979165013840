# Multiplies the rate by factor when validation stops improving.
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
mode: min    # min follows the validation loss, max the task's score; `monitor` takes the place of both
factor: 0.1
patience: 2  # evaluations
