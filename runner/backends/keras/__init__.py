"""Training in Keras, which runs in a worker process because it may need another Python environment.

The data, the order of the samples, the schedule and the stopwatch are those of a PyTorch trial.
"""
