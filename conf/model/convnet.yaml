# Convolutions with ReLU and pooling, then linear layers, in the sizes you give.
_target_: runner.models.small.convnet
filters: [32, 64]
kernel: 3
padding: 0
pool_every: 2      # convolutions per 2x2 max-pool
conv_dropout: 0.0  # after the last pool
hidden: [128]
dropout: 0.0       # after each hidden layer
init: torch        # torch, glorot
