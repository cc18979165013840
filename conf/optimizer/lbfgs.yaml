# L-BFGS, for small models and large batches. A step takes up to max_iter passes or more.
_target_: torch.optim.LBFGS
lr: 1.0
max_iter: 20
history_size: 10
line_search_fn: strong_wolfe
