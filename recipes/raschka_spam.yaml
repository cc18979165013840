# GPT-2 as a spam classifier, with its last block trained, as in Raschka's book.
defaults:
  - config
  - override model: hf
  - override dataset: sms_spam
  - override scheduler: constant
  - _self_

model:
  _target_: runner.models.raschka_gpt2.build
  repo: openai-community/gpt2
  freeze: [transformer.wte, transformer.wpe, transformer.h.0, transformer.h.1, transformer.h.2, transformer.h.3,
    transformer.h.4, transformer.h.5, transformer.h.6, transformer.h.7, transformer.h.8, transformer.h.9,
    transformer.h.10]
dataset: {context: 120}
optimizer: {weight_decay: 0.1}
precision: fp32
batch: 8
lr: 5.0e-5
clip: null
epochs: 5
seed: 123
drop_last: true
speedups: {split_by_length: false}  # This model pads every text to the full context itself.

published:
  source: Sebastian Raschka, github.com/rasbt/LLMs-from-scratch at 28c65cd, ch06.ipynb
  cost: 20 min on a CPU
  deviations:
    - The batches come in another order, since the source's evaluations also draw from its shuffling generator.
    - The source evaluates 5 batches every 50 steps, and this evaluates the validation set after each epoch.
  references:
    - metric: test_accuracy
      unit: percent
      value: 95.67
      tolerance: 3.3
      because: Two scores on 300 messages differ by up to 3.3 points 95% of the time.
    - metric: val_accuracy
      unit: percent
      value: 97.32
      tolerance: 3.7
      because: Two scores on 149 messages differ by up to 3.7 points 95% of the time.
    - metric: train_seconds
      unit: minutes
      value: 1.07
      hardware: a Mac's GPU (chip unnamed)
      because: The source names no chip.
