"""A PyTorch model as users write it, which a Keras trial must refuse."""

from torch import nn


def linear(num_classes):
    return nn.LazyLinear(num_classes)
