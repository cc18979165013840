"""Small models that the MLX tests name as `_target_`s."""

import random

import mlx.core as mx
import mlx.nn
import torch
import torchvision
from mlx.core.random import normal
from torch import nn


def own(name):
    return ("model=cifar_resnet", "~model.depth", f"model._target_={__name__}.{name}")


class Residual(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.dropout = nn.Dropout(dropout)

    def forward(self, images):
        return images + self.dropout(self.norm(self.convolution(images)).tanh())


def residual(num_classes, dropout=0.0, blocks=2):
    body = (Residual(dropout) for _ in range(blocks))
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), *body, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, num_classes)
    )


def vision_transformer(num_classes):
    return nn.Sequential(
        nn.Conv2d(3, 3, 1), torchvision.models.VisionTransformer(8, 4, 1, 2, 8, 8, num_classes=num_classes)
    )


class Linear(nn.Module):
    def __init__(self, in_features, num_classes):
        super().__init__()
        self.layer, self.unused, self.calls = nn.Linear(in_features, num_classes), nn.Linear(2, 2), 0

    def forward(self, images):
        return self.layer(self.before(images.view(len(images), -1)))

    def before(self, rows):
        return rows


class Sorting(Linear):
    def before(self, rows):
        return rows.sort()[0]


class Branching(Linear):
    def before(self, rows):
        return rows if rows.sum() > 0 else -rows


class Counting(Linear):
    def before(self, rows):
        self.calls += 1
        return rows / self.calls


class Gambling(Linear):
    def before(self, rows):
        return rows * random.random()


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Reversing(Linear):
    def forward(self, images):
        return Reversal.apply(super().forward(images))


class MlxResidual(mlx.nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.convolution, self.norm = mlx.nn.Conv2d(4, 4, 3, padding=1, bias=False), mlx.nn.BatchNorm(4)
        self.dropout = mlx.nn.Dropout(dropout)

    def __call__(self, images):
        return images + self.dropout(mx.tanh(self.norm(self.convolution(images))))


class MlxNet(mlx.nn.Module):
    def __init__(self, num_classes, dropout=0.0, frozen=False):
        super().__init__()
        self.first, self.head = mlx.nn.Conv2d(3, 4, 3), mlx.nn.Linear(6 * 6 * 4, num_classes)
        self.blocks = [MlxResidual(dropout) for _ in range(2)]
        if frozen:
            self.first.freeze()

    def __call__(self, images):
        images = self.first(images)
        for block in self.blocks:
            images = block(images)
        return self.head(images.flatten(1))


class MlxNoisy(MlxNet):
    def __call__(self, images):
        return super().__call__(images + normal(images.shape))
