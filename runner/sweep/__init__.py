"""Running trials in child processes."""
