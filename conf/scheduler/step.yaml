# Multiplies the rate by gamma at intervals or at milestones.
_target_: runner.optim.schedules.step
warmup_steps: 0
gamma: 0.1
every: null       # null: at half and three quarters of the run
milestones: null  # or a list
unit: epochs      # epochs, steps
