"""What `doctor` and `verify=true` run: checks of a device, and of a training step on it."""
