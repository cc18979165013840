# Half a cosine from lr down to min_lr.
_target_: runner.optim.schedules.cosine
warmup_steps: 0
min_lr: 0.0
