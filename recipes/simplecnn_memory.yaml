# SimpleCNN on CIFAR-10: what fp16 and 4 x 128 in place of 512 do to memory and speed.
defaults:
  - config
  - override model: simplecnn
  - override dataset: cifar10
  - override optimizer: adam
  - override scheduler: constant
  - _self_

dataset: {mean: [0.5], std: [0.5], limit: 10240, val_limit: 1024}
lr: 0.001
epochs: 1
engine: plain

# Always 512 samples to a step.
vars: {batch_for_1: 512, batch_for_4: 128}
batch: ${oc.select:'vars.batch_for_${accumulation}',128}

hydra:
  sweeper:
    params:
      precision: fp32,fp16
      accumulation: 1,4

published:
  source: '"Memory Optimization & Benchmarking", module 5 of PyTorch on Apple Silicon'
  cost: 20 s on a GPU, 5 min on a CPU without fp16 arithmetic
  deviations:
    - The source gives no figures for these settings. The length, 20 steps, is our choice.
  show: [samples_per_second, peak_memory_bytes]
