# Many steps on 32 samples. If the training loss does not near 0, the model or the loss has a fault.
steps: 300
eval_every: 100
dataset.limit: 32
dataset.val_limit: 128
augment: none
