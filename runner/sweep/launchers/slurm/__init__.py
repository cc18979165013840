"""`launcher=slurm`: trials as the jobs of an array. Jobs and the command share only files."""
