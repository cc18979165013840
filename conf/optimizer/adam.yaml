# Adam.
_target_: torch.optim.Adam
lr: ${if_fine_tuning:${if_adapter:2.0e-4,5.0e-5},0.001}
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: 0.0
