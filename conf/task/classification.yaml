# One class for each sample.
_target_: runner.tasks.classification.Classification
