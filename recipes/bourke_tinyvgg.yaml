# TinyVGG on CIFAR-10, CPU against GPU at 32 and 224 pixels: the winner changes with the size.
defaults:
  - config
  - override model: convnet
  - override dataset: cifar10
  - override optimizer: adam
  - override scheduler: constant
  - _self_

model: {filters: [10, 10, 10, 10], kernel: 3, padding: 0, pool_every: 2, hidden: []}
dataset: {mean: [0.0], std: [1.0]}
batch: 32
lr: 0.001
epochs: 3
seed: 42
engine: plain
workers: 2
persistent_workers: false

hydra:
  sweeper:
    params:
      dataset.size: 32,224
      device: cpu,gpu

published:
  source: Daniel Bourke, May 2022, github.com/mrdbourke/pytorch-apple-silicon
  cost: 30 min to 3 h, nearly all of it the CPU at 224 pixels
  deviations:
    - The loader works on tensors and the source's on PIL images, at the same values but another cost.
    - The batches come in another order. At 224 pixels some orders leave the model at chance, though not this seed's.
    - Both devices start from the weights of the source's CPU run. Its GPU run drew new ones.
    - The source makes its test pass before each epoch and this recipe after it, so its accuracy is an epoch behind.
  references:
    - metric: mean_epoch_seconds_with_eval
      where: {dataset.size: 32}
      by_hardware: {M1 Pro CPU: 34.1, M1 Pro GPU (14 or 16 cores): 40.1}
      tolerance_share: 0.3
      because: &one_run >-
        Each time is a single run with no spread, so 30% of the published figure is our choice, meant to
        catch a gross error. Another version of torch alone can exceed it: Raschka's Mac GPUs took 34 to 42%
        longer for VGG16 on a nightly that was four days older.
    - metric: mean_epoch_seconds_with_eval
      where: {dataset.size: 224}
      by_hardware: {M1 Pro CPU: 995.4, M1 Pro GPU (14 or 16 cores): 93.4}
      tolerance_share: 0.3
      because: *one_run
