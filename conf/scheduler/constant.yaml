# The same rate throughout.
_target_: runner.training.schedules.constant
warmup_steps: 0
