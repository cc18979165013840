# Keys that every model and dataset has, so that a user's own YAML need not list them.
model:
  pretrained: null  # true, the name of published weights, or a file
  freeze: null      # true: all but the last layer; or a list of layers
dataset:
  size: null
  resize: null
  holdout: null
  limit: null
  val_limit: null
  val_share: null
  split_seed: null
  val_split: null
  num_classes: null
  mean: null
  std: null
