# Chosen from the data's targets. It asks where they could mean two things.
_target_: runner.tasks.auto.choose
