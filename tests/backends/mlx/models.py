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


class Remembering(Linear):
    """It replaces its buffers, where BatchNorm changes them in place. One moves in evaluation too."""

    def __init__(self, in_features, num_classes):
        super().__init__(in_features, num_classes)
        self.mean, self.scale = nn.Buffer(torch.zeros(num_classes)), nn.Buffer(torch.ones(()))

    def forward(self, images):
        outputs = super().forward(images)
        if self.training:
            self.mean = 0.5 * self.mean + 0.5 * outputs.detach().mean(0)
        self.scale.data = 0.9 * self.scale + 0.05
        return (outputs - self.mean) * self.scale


class Tallying(Linear):
    def __init__(self, in_features, num_classes):
        super().__init__(in_features, num_classes)
        self.seen = []

    def before(self, rows):
        self.seen.append(len(rows))
        return rows / len(self.seen)


class Pruned(Linear):
    def __init__(self, in_features, num_classes):
        super().__init__(in_features, num_classes)
        self.layer.weight.register_hook(torch.triu)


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


class MlxCounting(MlxNet):
    calls = 0

    def __call__(self, images):
        self.calls += 1
        return super().__call__(images / self.calls)


class MlxGambling(MlxNet):
    def __call__(self, images):
        return super().__call__(images * random.random())


class MlxBranching(MlxNet):
    def __call__(self, images):
        return super().__call__(images if images.sum() > 0 else -images)


class MlxMisnamed(MlxNet):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.forward = mlx.nn.Linear(2, 2)


class MlxAssorted(mlx.nn.Module):
    """A quantized layer, a layer in two places, one that is kept in eval mode, and state of its own."""

    def __init__(self, num_classes):
        super().__init__()
        self.first = mlx.nn.QuantizedLinear(192, 4, bias=False)
        self.by_name = {"0": mlx.nn.Linear(4, 4, bias=False)}
        self.again, self.head = self.by_name["0"], mlx.nn.Linear(4, num_classes, bias=False)
        self.norm = mlx.nn.BatchNorm(4, affine=False).eval()
        self.calls = mx.array(0.0)

    def __call__(self, images):
        self.calls = self.calls + 1 if self.training else self.calls
        return self.head(self.norm(self.again(self.by_name["0"](self.first(images.flatten(1))))))
