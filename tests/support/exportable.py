"""Models as users write them: some that export, and some that cannot."""

import torch
from torch import nn
from torch.nn import functional


def _around(layer, features, num_classes):
    return nn.Sequential(nn.Conv2d(3, 4, 3, stride=4), layer, nn.Flatten(), nn.Linear(features, num_classes))


class ConvNet(nn.Module):
    """With the usual layers of a home-made network, a weight that is used twice, and one that is not used."""

    def __init__(self, num_classes):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        )
        self.twice = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=2), nn.GroupNorm(2, 8), nn.SiLU())
        self.drop = nn.Dropout2d(0.25)
        self.spare = nn.Linear(2, 2)
        self.head = nn.Linear(8 * 9, num_classes)

    def forward(self, images):
        maps = self.stem(images)
        maps = functional.avg_pool2d(maps + self.twice(maps), 2)
        maps = functional.adaptive_avg_pool2d(self.drop(self.twice(maps)), 3)
        return self.head(maps.view(len(maps), -1))


class _Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, maps):
        return self.function(maps)


def sorting(num_classes):
    return _around(_Apply(lambda maps: maps.sort(-1).values), 256, num_classes)


def branching(num_classes):
    return _around(_Apply(lambda maps: maps if maps.sum() > 0 else -maps), 256, num_classes)


def through_numpy(num_classes):
    return _around(_Apply(lambda maps: maps * torch.from_numpy(maps.detach().numpy())), 256, num_classes)


def counting(num_classes):
    """Depends on how often it was called."""
    calls = []
    return _around(_Apply(lambda maps: calls.append(0) or maps * len(calls)), 256, num_classes)


def volume(num_classes):
    layers = nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv3d(1, 1, 1))
    return _around(layers, 256, num_classes)


def noisy(num_classes):
    def shake(maps):
        noise = torch.randn_like(maps) + torch.empty_like(maps).uniform_(-2, 3) + torch.rand(8)
        return functional.dropout(maps + noise, 0.5) * torch.bernoulli(torch.full_like(maps, 0.9))

    return _around(_Apply(shake), 256, num_classes)


def recurrent(num_classes):
    class Rows(nn.Module):
        def __init__(self):
            super().__init__()
            self.cells = nn.LSTM(32, 8, batch_first=True)
            self.head = nn.Linear(8, num_classes)

        def forward(self, images):
            return self.head(self.cells(images[:, 0, ::8])[0][:, -1])

    return Rows()


def reordered(num_classes):
    """Leaves PyTorch's tensors in the channels-last layout, as ConvNeXt's blocks do."""

    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.conv = nn.LayerNorm(4), nn.Conv2d(4, 4, 3, padding=1)

        def forward(self, maps):
            maps = self.norm(maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
            maps = functional.pad(maps, [1, -1, 0, 0])
            return functional.max_pool2d(self.conv(maps).contiguous(memory_format=torch.channels_last), 2)

    return _around(Mixer(), 64, num_classes)


def residual(num_classes):
    """One of ResNet's blocks, with a strided shortcut."""
    from torchvision.models.resnet import BasicBlock  # The Keras worker imports this file too.

    shortcut = nn.Sequential(nn.Conv2d(4, 8, 1, 2, bias=False), nn.BatchNorm2d(8))
    return _around(nn.Sequential(BasicBlock(4, 8, 2, shortcut), nn.AdaptiveAvgPool2d(1)), 8, num_classes)


def repeated(num_classes):
    """One module under two names."""
    unit = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Tanh())
    return _around(nn.Sequential(unit, unit), 256, num_classes)
