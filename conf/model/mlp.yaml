# Fully connected layers over the flattened image.
_target_: runner.models.small.mlp
hidden: [256, 128]
activation: relu  # relu, gelu, sigmoid, tanh
dropout: 0.0
init: torch  # torch, glorot
