# BERT on the STS Benchmark, as in transformers' GLUE example.
defaults:
  - config
  - override model: hf
  - override dataset: stsb
  - override scheduler: linear
  - _self_

model: {repo: google-bert/bert-base-cased}
dataset: {context: 128}
optimizer: {weight_decay: 0.0}
batch: 32
lr: 2.0e-5
clip: 1.0
epochs: 3
seed: 42
metrics: [pearson, spearman]

published:
  source: github.com/huggingface/transformers at 04e25c6, examples/pytorch/text-classification
  cost: 1 hour on a CPU
  deviations:
    - A batch is padded to about its longest pair at most, and the source's to 128 tokens. That changes only the time.
    - The order of the batches, the head's first weights and the dropout come from other draws.
    - The pairs are those of github.com/PhilipMay/stsb-multi-mt, which we have not compared with GLUE's copy.
  references:
    - metric: val_pearson
      unit: percent
      value: 88.64
      tolerance: 1.5
      because: &spread Two correlations this high, on 1,500 pairs, differ by up to 1.5 points 95% of the time.
    - {metric: val_spearman, unit: percent, value: 88.48, tolerance: 1.5, because: *spread}
    - metric: train_seconds
      unit: minutes
      value: 2.22
      hardware: Titan RTX
      because: The source pads every pair to 128 tokens, and ran torch 1.6.
