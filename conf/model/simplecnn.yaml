# Two 3x3 convolutions with pooling, then two linear layers.
_target_: runner.models.small.simplecnn
min_size: 4
dropout: 0.0
