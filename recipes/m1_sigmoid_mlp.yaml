# A 784-256-128-10 sigmoid network on MNIST for 100 epochs, as published in Keras (framework=keras).
defaults:
  - config
  - override model: mlp
  - override dataset: mnist
  - override optimizer: sgd
  - override scheduler: constant
  - _self_

model: {hidden: [256, 128], activation: sigmoid, init: glorot}
dataset: {mean: [0.0], std: [1.0]}
optimizer: {momentum: 0.0}
batch: 128
lr: 0.01
epochs: 100
keras: {backend: tensorflow}

published:
  source: '"GPU Training on Apple M1"'
  cost: 2 min on a CPU
  deviations:
    - The source is Keras on TensorFlow, as here with framework=keras, but trains through `fit`.
    - It trains from arrays and not from a loader, hence engine=fast.
  references:
    - metric: mean_epoch_seconds_with_eval
      where: {framework: torch}
      by_hardware: {M1 GPU: 3, Tesla T4: 2}
      because: The times are another framework's, rounded to whole seconds.
    - metric: mean_epoch_seconds_with_eval
      where: {framework: keras}
      by_hardware: {M1 GPU: 3, Tesla T4: 2}
      because: The times are rounded to whole seconds, and include the progress bar of `fit`.
