# GPT-2 as a spam classifier, with LoRA on every linear layer, as in Raschka's book.
defaults:
  - config
  - override model: hf
  - override dataset: sms_spam
  - override scheduler: constant
  - override adapter: lora
  - _self_

model:
  _target_: runner.models.raschka_gpt2.build
  repo: openai-community/gpt2
adapter: {rank: 16, alpha: 16, init_range: 0.25, targets: ["*"]}
dataset: {context: 120}
optimizer: {weight_decay: 0.1}
precision: fp32
batch: 8
lr: 8.0e-4
clip: null
epochs: 5
seed: 123
drop_last: true
speedups: {split_by_length: false}  # This model pads every text to the full context itself.

published:
  source: Sebastian Raschka, github.com/rasbt/LLMs-from-scratch at 28c65cd, appendix-E.ipynb
  cost: 40 min on a CPU
  deviations:
    - The batches come in another order, since the source's evaluations also draw from its shuffling generator.
    - The source evaluates 5 batches every 50 steps, and this evaluates the validation set after each epoch.
    - The adapters start from the same distribution as the source's, but from other draws.
  references:
    - metric: test_accuracy
      unit: percent
      value: 96.67
      tolerance: 2.9
      because: Two scores on 300 messages differ by up to 2.9 points 95% of the time.
    - metric: val_accuracy
      unit: percent
      value: 97.99
      tolerance: 3.2
      because: Two scores on 149 messages differ by up to 3.2 points 95% of the time.
    - metric: train_seconds
      unit: minutes
      by_hardware:
        M4 Pro GPU: 2.16
        M1 CPU: 12.10
        DGX Spark: 1.02
      tolerance_share: 0.3
      because: >-
        Each time is a single run with no spread, and includes the source's evaluations. So 30% of it is our
        choice, meant to catch a gross error.
