# LeNet-5 with tanh and max-pooling.
_target_: runner.models.small.lenet
min_size: 16
