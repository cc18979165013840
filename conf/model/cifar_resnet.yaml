# He et al.'s ResNet for CIFAR, with shortcuts that have no weights.
_target_: runner.models.cifar_resnet.cifar_resnet
depth: 20
