# A workload: ResNet-18 on the digits, at 64 pixels.
model: resnet18
dataset: digits
dataset.size: 64
batch: 128
