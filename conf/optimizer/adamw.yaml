# Adam with decoupled weight decay.
_target_: torch.optim.AdamW
lr: ${if_fine_tuning:${if_adapter:2.0e-4,5.0e-5},${if_table:0.01,0.001}}
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: ${if_table:auto,0.01}  # auto: more for fewer samples
