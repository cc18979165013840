# SimpleCNN on CIFAR-10 at batch 32 to 512: steady speed and true peak memory.
defaults:
  - config
  - override model: simplecnn
  - override dataset: cifar10
  - override optimizer: adam
  - override scheduler: constant
  - _self_

dataset: {mean: [0.5], std: [0.5]}
lr: 0.001
epochs: 1
engine: plain

hydra:
  sweeper:
    params:
      batch: 32,64,128,256,512

published:
  source: '"Memory Optimization & Benchmarking", module 5 of PyTorch on Apple Silicon'
  cost: 5 min on a CPU
  deviations:
    - A whole epoch is timed, with warm-up apart; the source times one step, and runs out of memory at 512.
  references:
    - {metric: samples_per_second, where: {batch: 32}, value: 711, because: &cold one cold unsynchronised step on unnamed hardware}
    - {metric: peak_memory_bytes, where: {batch: 32}, unit: GB, value: 0.82, because: &large far more than its tensors need}
    - {metric: samples_per_second, where: {batch: 64}, value: 1231, because: *cold}
    - {metric: peak_memory_bytes, where: {batch: 64}, unit: GB, value: 1.24, because: *large}
    - {metric: samples_per_second, where: {batch: 128}, value: 1882, because: *cold}
    - {metric: peak_memory_bytes, where: {batch: 128}, unit: GB, value: 2.15, because: *large}
    - {metric: samples_per_second, where: {batch: 256}, value: 1803, because: *cold}
    - {metric: peak_memory_bytes, where: {batch: 256}, unit: GB, value: 4.32, because: *large}
