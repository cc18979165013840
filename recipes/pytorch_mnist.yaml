# The MNIST network of pytorch/examples: Adadelta, 14 epochs.
defaults:
  - config
  - override model: convnet
  - override dataset: mnist
  - override optimizer: adadelta
  - override scheduler: step
  - _self_

model: {filters: [32, 64], kernel: 3, padding: 0, pool_every: 2, conv_dropout: 0.25, hidden: [128], dropout: 0.5}
scheduler: {every: 1, gamma: 0.7}
batch: 64
lr: 1.0
epochs: 14
seed: 1

published:
  source: github.com/pytorch/examples, mnist/main.py, with the five runs of its pull request 658
  cost: 10 min on a CPU, 20 s on a GPU
  deviations:
    - The data is always shuffled; the source shuffles only on an accelerator.
    - The order of the samples, and so the run, is another draw than the source's seed 1.
  references:
    - metric: val_accuracy
      unit: percent
      value: [99.12, 99.24]
      tolerance: 0.10
      because: >-
        A sixth run falls outside the range of five a third of the time. That range puts the standard
        deviation at 0.052, and a 95% prediction interval then reaches 0.10 past either end.
