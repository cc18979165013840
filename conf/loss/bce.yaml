# Binary cross-entropy of each logit, which multilabel uses by default.
_target_: torch.nn.BCEWithLogitsLoss
pos_weight: null  # a list, with one per label
