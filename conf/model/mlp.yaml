# Fully connected layers over the flattened input.
_target_: runner.models.small.mlp
hidden:
  - ${if_table:128,256}
  - ${if_table:64,128}
activation: ${if_table:gelu,relu}  # relu, gelu, sigmoid, tanh
dropout: 0.0
init: torch  # torch, glorot
