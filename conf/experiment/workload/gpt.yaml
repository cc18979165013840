# A workload: a GPT of 11 million weights on Shakespeare.
model: gpt
dataset: shakespeare
model.layers: 6
model.heads: 6
model.width: 384
dataset.context: 256
dataset.val_limit: 64
batch: 16
