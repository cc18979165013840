# LeNet on MNIST for one epoch, draw for draw as Raschka ran it.
defaults:
  - config
  - override model: lenet
  - override dataset: mnist
  - override optimizer: adam
  - override scheduler: constant
  - _self_

dataset: {size: 32, holdout: 0.1, mean: [0.5], std: [0.5]}
batch: 128
lr: 0.001
epochs: 1
seed: 123
shuffle: global
drop_last: true
log_every: 1
engine: plain
workers: 2

published:
  source: Sebastian Raschka, May 2022, github.com/rasbt/machine-learning-notes, benchmark/pytorch-m1-gpu
  cost: 30 s on a CPU
  deviations:
    - The loader works on tensors and the source's on PIL images, at the same values but another cost.
    - The source ran torch as of May 2022; the Macs' times are from its nightly builds.
  references:
    - metric: test_accuracy
      unit: percent
      value: 97.40
      tolerance: 0.03
      because: His six CPU and CUDA logs, all of this seed, span 97.39 to 97.42%.
    - metric: train_loss
      step: 1
      value: 2.3098
      tolerance: 0.0003
      because: &spread The losses are his RTX 3090's; his six logs differ by up to 0.0003.
    - {metric: train_loss, step: 101, value: 0.2646, tolerance: 0.0003, because: *spread}
    - {metric: train_loss, step: 201, value: 0.1438, tolerance: 0.0003, because: *spread}
    - {metric: train_loss, step: 301, value: 0.1010, tolerance: 0.0003, because: *spread}
    - {metric: train_loss, step: 401, value: 0.0733, tolerance: 0.0003, because: *spread}
    - metric: first_epoch_seconds
      unit: minutes
      by_hardware:
        RTX 3090: 0.18
        RTX 2080 Ti: 0.44
        GTX 1080 Ti: 0.44
        M1 Pro GPU (learned nothing): 0.58
        M1 GPU (learned nothing): 0.92
        M1 Pro CPU: 0.08
        M1 CPU: 0.18
        Intel CPU: 0.41
      tolerance_share: 0.3
      because: >-
        Each time is a single run with no spread, so 30% of the published figure is our choice, meant to
        catch a gross error. Another version of torch alone can exceed it: Raschka's Mac GPUs took 34 to 42%
        longer for VGG16 on a nightly that was four days older.
