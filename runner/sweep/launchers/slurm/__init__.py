"""`launcher=slurm`: trials as the jobs of an array. They share nothing with the command but the files."""
