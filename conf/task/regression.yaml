# One or more numbers for each sample.
_target_: runner.tasks.regression.Regression
