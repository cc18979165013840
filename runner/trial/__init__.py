"""The child process of a trial: the only code that imports torch."""
