# ResNet-18 on the built-in digits at three batch sizes.
defaults:
  - config
  - override model: resnet18
  - override dataset: digits
  - _self_

hydra:
  sweeper:
    params:
      batch: 32,64,128
