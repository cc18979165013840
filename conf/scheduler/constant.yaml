# The same rate throughout.
_target_: runner.optim.schedules.constant
warmup_steps: 0
