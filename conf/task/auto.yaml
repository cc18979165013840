# Chosen from the data: language_model for text, else classification.
_target_: runner.tasks.auto.choose
