# mlx-examples' ResNet-20 on CIFAR-10, in MLX: 30 epochs to 84.1%.
defaults:
  - config
  - override model: cifar_resnet
  - override dataset: cifar10
  - override optimizer: adam
  - override scheduler: constant
  - _self_

framework: mlx
model: {depth: 20}
dataset: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
augment: crop_flip
batch: 256
lr: 0.001
epochs: 30

published:
  source: github.com/ml-explore/mlx-examples, cifar/ at 7ddca42. Its figures date from January 2024 and MLX 0.0.9
  cost: 90 min at the source's speed on an M1; days on MLX's CPU build
  deviations:
    - Adam corrects its bias, as torch's does. The source's does not, so its first steps are longer.
    - The test set is scored with BatchNorm's running statistics. The source uses each test batch's own.
    - Accuracy is a mean over images; the source's is one over batches.
    - Convolutions start from He's initialisation; the source's start from MLX's default.
    - A shortcut's empty channels come last; the source puts half of them first.
    - The step is compiled and loading is timed. Neither is so in the source's figure.
  references:
    - metric: val_accuracy
      unit: percent
      value: 84.1
      because: >-
        It is one run, with another optimizer and another way of scoring. Nothing says how far those move
        it, so it is shown and not judged.
    - metric: train_loss
      value: 0.294
      because: It is of the same single run.
    - metric: samples_per_second
      value: 270.81
      hardware: M1 GPU
      because: It dates from before mx.compile, and is no target today.
