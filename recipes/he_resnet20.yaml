# He et al.'s ResNet-20 on CIFAR-10: 64,000 steps to 8.75% error.
defaults:
  - config
  - override model: cifar_resnet
  - override dataset: cifar10
  - override optimizer: sgd
  - override scheduler: step
  - _self_

model: {depth: 20}
optimizer: {momentum: 0.9, weight_decay: 0.0001}
scheduler: {milestones: [32000, 48000], unit: steps, gamma: 0.1}
augment: crop_flip
batch: 128
lr: 0.1
steps: 64000
drop_last: true

published:
  source: He, Zhang, Ren and Sun, "Deep Residual Learning for Image Recognition", 2015, section 4.2, table 6
  cost: 6 min on a large GPU, half a day on a CPU
  deviations:
    - Images are normalised by channel; the paper subtracts the mean of each pixel.
    - The border that crops reach into is black.
    - One device sees all 128 samples; in the paper BatchNorm saw 64 on each of two.
    - The last layer starts as torch's does.
    - Each epoch leaves out the 80 samples after its last full batch.
  references:
    - metric: val_accuracy
      unit: error_percent
      value: 8.75
      tolerance: 0.63
      because: >-
        The paper's five ResNet-110 runs have a standard deviation of 0.16. Two runs then differ by up to
        0.63 95% of the time, by Student's t with four degrees of freedom.
