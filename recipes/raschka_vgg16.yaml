# VGG16 with BatchNorm on CIFAR-10 at 224 pixels for one epoch, beside Raschka's chips.
defaults:
  - config
  - override model: vgg16_bn
  - override dataset: cifar10
  - override optimizer: adam
  - override scheduler: constant
  - _self_

dataset: {resize: 256, size: 224, holdout: 0.1, mean: [0.5], std: [0.5]}
augment: crop
batch: 32
lr: 0.0005
epochs: 1
drop_last: true
tf32: true
engine: plain
workers: 2

published:
  source: Sebastian Raschka, May 2022, github.com/rasbt/machine-learning-notes, benchmark/pytorch-m1-gpu
  cost: 2 to 85 min on a GPU, hours on a CPU
  deviations:
    - The loader works on tensors and the source's on PIL images, at the same values but another cost.
    - TF32 is on where the GPU has it. It covers matrix products too, which the source may not have had.
    - The source ran torch as of May 2022; the Macs' times are from the later of his two nightlies, of 22 May.
  references:
    - metric: first_epoch_seconds
      unit: minutes
      by_hardware:
        RTX 3090: 3.36
        Titan V: 5.03
        RTX 2080 Ti: 5.75
        GTX 1080 Ti: 7.65
        M1 Ultra GPU (48 or 64 cores): 13.41
        M1 Max GPU (24 or 32 cores): 31.54
        M1 Pro GPU (learned nothing): 42.12
        M1 GPU (learned nothing): 84.00
        M1 Ultra CPU: 109.27
        M1 Pro CPU: 110.48
        Intel CPU: 150.83
      tolerance_share: 0.3
      because: >-
        Each time is a single run with no spread, so 30% of the published figure is our choice, meant to
        catch a gross error. Another version of torch alone can exceed it: Raschka's Mac GPUs took 34 to 42%
        longer for VGG16 on a nightly that was four days older.
    - metric: test_accuracy
      unit: percent
      value: [12.5, 39.2]
      because: His runs were never seeded, and those that learned at all spread this widely.
