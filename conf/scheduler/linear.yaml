# A straight line from lr down to min_lr, as in transformers' Trainer.
_target_: runner.optim.schedules.linear
warmup_steps: 0
min_lr: 0.0
