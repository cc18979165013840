# A workload: two convolutions on the digits.
model: simplecnn
dataset: digits
batch: 128
