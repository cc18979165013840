# The two-convolution network of the Fashion-MNIST README, 200,000 steps of plain SGD.
defaults:
  - config
  - override model: convnet
  - override dataset: fashion_mnist
  - override optimizer: sgd
  - override scheduler: constant
  - _self_

model: {filters: [32, 64], kernel: 5, padding: 2, pool_every: 1, hidden: [1024], dropout: 0.4, init: glorot}
dataset: {mean: [0.0], std: [1.0]}
optimizer: {momentum: 0.0}
batch: 400
lr: 0.001
steps: 200000
eval_every: 2000
tf32: true

published:
  source: github.com/zalandoresearch/fashion-mnist, its README and benchmark/convnet.py
  cost: a day on a CPU, 3 min on a GPU
  deviations:
    - TF32 is on where the GPU has it; the source predates it.
    - The source does not say which of its 100 evaluations it reports. This takes the last.
    - Expect about 90.4%. The published figure seems to be of a longer run; docs/recipes.md has the evidence.
  references:
    - metric: val_accuracy
      unit: percent
      value: 91.6
      tolerance: 0.8
      because: >-
        One submitted figure, with no spread. Two scores on 10,000 images differ by up to 0.8 points
        95% of the time, from sampling alone.
