# The loss that the model's forward returns.
_target_: runner.tasks.model_loss.ModelLoss
