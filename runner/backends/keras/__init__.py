"""A trial with `framework=keras`.

The data, the order of the samples, the schedule, the loop and the stopwatch are those of a PyTorch trial.
Only the arithmetic happens elsewhere: in ../keras_worker, which gets a window of steps at a time.
"""
