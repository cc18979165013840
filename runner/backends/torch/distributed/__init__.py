"""One trial over several processes, with torchrun and DistributedDataParallel."""
