# Five models on 1,000 MNIST samples, CPU against GPU: the cold first epoch beside a warm one.
defaults:
  - config
  - override model: resnet18
  - override dataset: mnist
  - override optimizer: adam
  - override scheduler: constant
  - _self_

dataset: {limit: 1000, val_limit: 1000}
batch: 32
lr: 0.0001
epochs: 2
engine: plain

hydra:
  sweeper:
    params:
      model: vgg16,alexnet,resnet18,mobilenet_v2,efficientnet_b0
      device: cpu,gpu

published:
  source: '"PyTorch training on M1-Air GPU", May 2022, which found the CPU faster and gave its figures in pictures'
  cost: 4 min on a CPU
  deviations:
    - The source states no batch, input size or optimizer. Batch 32, each model's least size and Adam at 0.0001 are our choice.
    - The source times one epoch, which is first_epoch_seconds. A second is added, as epoch_seconds.
    - The source ran a nightly build of torch from May 2022.
  show: [first_epoch_seconds, epoch_seconds, warmup_seconds]
