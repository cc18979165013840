"""Where a sweep's trials run: on this machine, on Slurm, or under the user's own torchrun."""
