# ResNet-50 on CIFAR-100 for 5 epochs, beside Bourke's Macs and cards.
defaults:
  - config
  - override model: resnet50
  - override dataset: cifar100
  - override optimizer: adam
  - override scheduler: constant
  - _self_

dataset: {mean: [0.0], std: [1.0]}
batch: 64
lr: 0.001
epochs: 5
seed: 42
engine: plain
workers: all
persistent_workers: false

published:
  source: Daniel Bourke, December 2023, github.com/mrdbourke/mac-ml-speed-test, the PyTorch results
  cost: 10 min on a Mac's GPU, 2 h on a CPU
  deviations:
    - The loader works on tensors and the source's on PIL images, at the same values but another cost.
    - His CIFAR-100 script loads CIFAR-10, which is the same size.
    - He reads two values back in each step; this reads one.
    - Each epoch is evaluated, outside the time.
  references:
    - metric: mean_epoch_seconds
      by_hardware:
        M1 Pro GPU (16 cores): 164.8
        M3 GPU (10 cores): 134.3
        M3 Pro GPU (14 cores): 138.9
        M3 Max GPU (30 cores): 152.7
        TITAN RTX: 17.2
        V100 (Colab): 34.1
      tolerance_share: 0.3
      because: >-
        Each time is a single run, and the same Macs ran up to 30% apart in Raschka's logs between two
        versions of torch.
