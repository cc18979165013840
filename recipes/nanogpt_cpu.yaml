# nanoGPT's laptop-sized character model of Shakespeare.
defaults:
  - config
  - override model: gpt
  - override dataset: shakespeare
  - override optimizer: adamw
  - override scheduler: cosine
  - _self_

model: {layers: 4, heads: 4, width: 128, dropout: 0.0}
dataset: {context: 64}
batch: 12
steps: 2000
optimizer: {betas: [0.9, 0.99], weight_decay: 0.1}
scheduler: {warmup_steps: 100, min_lr: 0.0001}
lr: 0.001
decay: matrices
clip: 1.0
drop_last: true
eval_every: 250
seed: 1337

published:
  source: Andrej Karpathy, github.com/karpathy/nanoGPT, the shakespeare_char example of its README
  cost: 3 min on a CPU
  deviations:
    - Validation covers the whole held-out text once; the source draws 20 random batches from it.
    - The first weights and the batches are another draw than the source's seed 1337.
    - Warm-up reaches the full rate one step sooner.
  references:
    - metric: val_loss
      value: 1.88
      tolerance: 0.05
      because: >-
        The source scores 240 random windows. If windows vary by 0.25 and runs by 0.01, two such figures
        differ by up to 0.045 95% of the time, and the published one is rounded to 0.01.
    - metric: total_seconds
      unit: minutes
      value: 3
      hardware: A MacBook CPU
      because: The README says "about 3 minutes" and names no chip.
