"""What `doctor` and `verify=true` run: tests of a device, and of a step on it."""
