# A quick run through all the code: one epoch of a few samples, in plain PyTorch.
epochs: 1
steps: null
dataset.limit: 256
dataset.val_limit: 128
log_every: 1
engine: plain
compile: false
workers: 0
