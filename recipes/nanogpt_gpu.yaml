# nanoGPT's 10.7-million-parameter character model of Shakespeare.
defaults:
  - config
  - override model: gpt
  - override dataset: shakespeare
  - override optimizer: adamw
  - override scheduler: cosine
  - _self_

model: {layers: 6, heads: 6, width: 384, dropout: 0.2}
dataset: {context: 256}
batch: 64
steps: 5000
optimizer: {betas: [0.9, 0.99], weight_decay: 0.1}
scheduler: {warmup_steps: 100, min_lr: 0.0001}
lr: 0.001
decay: matrices
clip: 1.0
drop_last: true
eval_every: 250
seed: 1337
precision: bf16
compile: true

published:
  source: Andrej Karpathy, github.com/karpathy/nanoGPT, the shakespeare_char example of its README
  cost: 2 min on a large GPU, a day on a CPU
  deviations:
    - Validation covers the whole held-out text once; the source draws 200 random batches from it.
    - The first weights and the batches are another draw than the source's seed 1337.
    - Warm-up reaches the full rate one step sooner.
  references:
    - metric: best_val_loss
      value: 1.4697
      tolerance: 0.02
      because: >-
        One run, with no spread. The held-out text is 435 windows; if they vary by 0.2, two standard
        errors of their mean are 0.02.
    - metric: total_seconds
      unit: minutes
      value: 3
      hardware: A100
      because: The README says "about 3 minutes", with far larger evaluations than these.
