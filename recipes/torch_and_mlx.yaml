# PyTorch beside MLX on a small CNN, a ResNet, a GPT and a LoRA fine-tune.
defaults:
  - config
  - _self_

precision: fp32
steps: 60
eval_every: 60
drop_last: true
repeats: 3

hydra:
  sweeper:
    params:
      experiment: workload/small_cnn,workload/resnet,workload/gpt,workload/lora
      framework: torch,mlx

published:
  source: None. Published comparisons differ in their models, dropout or optimizers; this one's two sides do not
  cost: not yet timed on a Mac; many hours on MLX's CPU build
  deviations:
    - Each framework has its defaults, so MLX compiles its step and torch does not.
  show: [samples_per_second, peak_memory_bytes, train_loss]
