# Speed and memory with verdicts: five processes per setting, each timed for five seconds.
repeats: 5
steps: 1000000
eval_every: 1000000
stop_after: 5
dataset.val_limit: 128
