# Up from lr/25 to lr, then down to almost nothing.
_target_: runner.optim.schedules.one_cycle
warmup_steps: 0  # length of the rise; 0 takes pct_start of the run
pct_start: 0.3
