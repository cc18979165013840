# Generated images of any shape: a pattern per class under noise. For speed and memory, not accuracy.
_target_: runner.data.builtin.synthetic
size: null  # null: 32, or the least that the model takes
limit: 4096
val_limit: 512
channels: 3
classes: 10
mean: [0.5]
std: [0.25]
