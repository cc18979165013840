# Cross-entropy of the logits.
_target_: torch.nn.CrossEntropyLoss
label_smoothing: 0.0
weight: null  # a list, with one per class
