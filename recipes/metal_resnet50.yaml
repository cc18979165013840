# ResNet-50 on CIFAR-100 for 5 epochs, beside Bourke's Macs and cards. Also with framework=keras.
defaults:
  - config
  - override model: resnet50
  - override dataset: cifar100
  - override optimizer: adam
  - override scheduler: constant
  - _self_

vars:
  torch: {std: 1.0, workers: all}
  keras: {std: 0.00392156862745098, workers: null}  # pixels from 0 to 255, from arrays

dataset:
  mean: [0.0]
  std: ["${vars.${framework}.std}"]
keras: {backend: tensorflow}
batch: 64
lr: 0.001
epochs: 5
seed: 42
engine: plain
workers: ${vars.${framework}.workers}
persistent_workers: false

published:
  source: Daniel Bourke, December 2023, github.com/mrdbourke/mac-ml-speed-test
  cost: 10 min on a Mac's GPU, 1 h on a CPU
  deviations:
    - In PyTorch, the loader works on tensors and the source's on PIL images, at the same values but another cost.
    - His PyTorch script for CIFAR-100 loads CIFAR-10, which is the same size.
    - He reads two values back in each step; this reads one.
    - In Keras, the source trains through `fit`, with Adam's epsilon at 1e-7.
    - Each epoch is evaluated, outside the time.
  references:
    - metric: mean_epoch_seconds
      where: {framework: torch}
      by_hardware:
        M1 Pro GPU (16 cores): 164.8
        M3 GPU (10 cores): 134.3
        M3 Pro GPU (14 cores): 138.9
        M3 Max GPU (30 cores): 152.7
        TITAN RTX: 17.2
        V100 (Colab): 34.1
      tolerance_share: 0.3
      because: >-
        Each time is a single run with no spread, so 30% of the published figure is our choice, meant to
        catch a gross error. Another version of torch alone can exceed it: Raschka's Mac GPUs took 34 to 42%
        longer for VGG16 on a nightly that was four days older.
    - metric: mean_epoch_seconds
      where: {framework: keras}
      by_hardware:
        M1 Pro GPU (16 cores): 57.7
        M3 GPU (10 cores): 67.5
        M3 Pro GPU (14 cores): 49.6
        M3 Max GPU (30 cores): 47.8
        TITAN RTX: 19.2
        V100 (Colab): 43.4
      because: Each time is a single run of `fit`, and no spread between versions of TensorFlow is known.
