"""Models with a planted fault or bottleneck, and healthy ones that invite a false alarm."""

import os
import signal
from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional
from torchvision.models import mobilenet_v2
from torchvision.models.resnet import BasicBlock
from torchvision.ops import StochasticDepth


def model(name, **arguments):
    """Overrides that choose a factory of this module."""
    extra = (f"+model.{key}={value}" for key, value in arguments.items())
    return ("model=lenet", f"model._target_=tests.support.faulty.{name}", "dataset.size=16", *extra)


def _under_test(tensor):
    """True everywhere but in the reference, which is fp32 on the CPU."""
    return tensor.device.type != "cpu" or torch.is_autocast_enabled("cpu")


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, factor):
        context.factor = factor
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor, None


class _FaultyConv(nn.Conv2d):
    fault, factor = None, 1.0

    def forward(self, inputs):
        fault, weight, bias = self.fault if _under_test(inputs) else None, self.weight, self.bias
        if fault == "input_gradient":
            inputs = _ScaleGradient.apply(inputs, self.factor)
        if fault == "weight_gradient":
            weight = _ScaleGradient.apply(weight, self.factor)
        if fault == "bias_gradient":
            bias = _ScaleGradient.apply(bias, self.factor)
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        outputs = functional.conv2d(inputs, weight, bias, padding=1)
        return outputs * self.factor if fault == "output" else outputs


def stack(in_channels, num_classes, fault=None, factor=1.5, at=1):
    """Three convolutions, `block0.conv` to `block2.conv`. The fault is in number `at`."""
    layers = OrderedDict()
    for number in range(3):
        conv = _FaultyConv(8 if number else in_channels, 8, 3)
        conv.fault, conv.factor = fault if number == at else None, float(factor)
        parts = OrderedDict(conv=conv, act=nn.ReLU(inplace=True), norm=nn.BatchNorm2d(8))
        layers[f"block{number}"] = nn.Sequential(parts)
    layers.update(pool=nn.AdaptiveAvgPool2d(2), flatten=nn.Flatten(), head=nn.Linear(32, num_classes))
    return nn.Sequential(layers)


class pooled(nn.Module):
    """Pools between its layers, as tutorials do. The fault is in what `second` passes back."""

    def __init__(self, in_channels, num_classes, factor):
        super().__init__()
        self.first, self.second = nn.Conv2d(in_channels, 8, 3, padding=1), _FaultyConv(8, 8, 3)
        self.second.fault, self.second.factor = "input_gradient", float(factor)
        self.head = nn.Linear(8 * 4 * 4, num_classes)

    def forward(self, images):
        for conv in (self.first, self.second):
            images = functional.max_pool2d(conv(images).relu(), 2)
        return self.head(images.flatten(1))


class _LastOfTies(nn.MaxPool2d):
    def forward(self, maps):
        return super().forward(maps.flip(2, 3)).flip(2, 3) if _under_test(maps) else super().forward(maps)


def other_ties(in_channels, num_classes):
    """Healthy: its pooling picks the last of equal values, where the CPU's picks the first."""
    layers = nn.Conv2d(in_channels, 8, 3, padding=1), nn.ReLU(inplace=True), _LastOfTies(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8 * 8 * 8, num_classes))


def deep(num_classes):
    """MobileNetV2, with a wrong gradient from one convolution halfway down."""

    def spoil(_, inputs):
        return _ScaleGradient.apply(inputs[0], 1.2) if _under_test(inputs[0]) else None

    net = mobilenet_v2(num_classes=num_classes)
    net.features[9].conv[2].register_forward_pre_hook(spoil)
    return net


def narrow_resnet(in_channels, num_classes):
    """Healthy, and as deep as ResNet-18, but quick even in a CPU's fp16."""
    stem = nn.Conv2d(in_channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    blocks = (BasicBlock(8, 8) for _ in range(8))
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, num_classes))


def zero_head(in_channels, num_classes):
    net = stack(in_channels, num_classes, "input_gradient")
    nn.init.zeros_(net.head.weight)
    return net


class awkward(nn.Module):
    """Healthy: random layers, biases before BatchNorm, ties, tied weights, attention, a layer used twice."""

    def __init__(self, in_channels, num_classes):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(in_channels, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.ReLU6(inplace=True),
            nn.MaxPool2d(2),
            nn.Dropout2d(0.2),
        )
        self.branch = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), StochasticDepth(0.5, "row"))
        self.attention = nn.MultiheadAttention(8, 2, dropout=0.3, batch_first=True)
        self.twice, self.tied = nn.Linear(8, 8), nn.Linear(8, 8)
        self.tied.weight = self.twice.weight
        self.head = nn.Linear(8, num_classes)
        self.register_buffer("mask", torch.full((64, 64), -torch.inf).triu(1))

    def forward(self, images):
        maps = self.stem(images)
        tokens = (maps + self.branch(maps)).flatten(2).transpose(1, 2)
        tokens = tokens + self.attention(tokens, tokens, tokens, attn_mask=self.mask, need_weights=False)[0]
        heads = tokens[:, None].contiguous()
        tokens = functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.2)[:, 0]
        tokens = self.tied(self.twice(functional.gelu(self.twice(tokens))))
        features = functional.dropout(tokens.mean(1), 0.3)
        return self.head(features + 0.1 * torch.randn_like(features))


class steep(nn.Sequential):
    """Healthy, with gradients that overflow at fp16's first loss scales."""

    def __init__(self, in_channels, num_classes, image_size):
        super().__init__(nn.Flatten(), nn.Linear(in_channels * image_size**2, num_classes))

    def forward(self, images):
        return 50 * super().forward(images)


class viewing(nn.Module):
    """Healthy, but it cannot take channels_last."""

    def __init__(self, in_channels, num_classes):
        super().__init__()
        self.conv, self.head = nn.Conv2d(in_channels, 4, 9), nn.Linear(4 * 8 * 8, num_classes)

    def forward(self, images):
        return self.head(self.conv(images).view(len(images), -1))


def pooling_3d(in_channels, num_classes):
    """MPS lacks this pooling in every torch from 2.11 to 2.16."""
    volume = nn.Unflatten(1, (1, 4))
    pool = nn.FractionalMaxPool3d(2, output_size=2)
    return nn.Sequential(nn.Conv2d(in_channels, 4, 1), volume, pool, nn.Flatten(), nn.Linear(8, num_classes))


def tiny_layers(in_channels, num_classes, image_size, depth=40):
    inner = [layer for _ in range(depth) for layer in (nn.Linear(4, 4), nn.Tanh())]
    first = nn.Linear(in_channels * image_size**2, 4)
    return nn.Sequential(nn.Flatten(), first, *inner, nn.Linear(4, num_classes))


def wide(in_channels, num_classes, width=64):
    convs = nn.Conv2d(in_channels, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 5, padding=2)
    return nn.Sequential(*convs, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, num_classes))


class dies_when_profiled(nn.Sequential):
    def __init__(self, in_channels, num_classes, image_size):
        super().__init__(nn.Flatten(), nn.Linear(in_channels * image_size**2, num_classes))

    def forward(self, images):
        if torch.autograd._profiler_enabled():
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(images)


class dies_when_checked(dies_when_profiled):
    def forward(self, images):
        if self._forward_hooks:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(images)
