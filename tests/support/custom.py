"""A user's datasets, models, losses and optimizers."""

import random

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from tests.support.pictures import noise

X = torch.randn(24, 5, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)


def use(group, name, *arguments):
    """Overrides that fill a group from this module, or from torch."""
    target = name if "." in name else f"tests.support.custom.{name}"
    keys = (f"_target_={target}", *arguments)
    return f"~{group}", *(f"++{group}.{key}" for key in keys)


def points():
    return TensorDataset(X, Y), TensorDataset(X, Y)


def linear(in_features, num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(in_features, 4), nn.Tanh(), nn.Linear(4, num_classes))


def lazy(num_classes):
    return nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(num_classes))


def embedding(in_features, num_classes):
    return nn.Sequential(nn.Embedding(50, 4), nn.Flatten(), nn.Linear(4 * in_features, num_classes))


def convolutional(num_classes):
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, num_classes))


class Odd(nn.Linear):
    def __init__(self, in_features, num_classes, fault):
        super().__init__(in_features, num_classes)
        self.fault = fault

    def forward(self, inputs):
        logits = super().forward(inputs.flatten(1))
        return {"narrow": logits[:, :1]}[self.fault]


def two_rates(model, lr):
    groups = [{"params": model[1].parameters(), "lr": lr / 10}, {"params": model[3].parameters()}]
    return torch.optim.SGD(groups, lr=lr)


def focal(logits, labels, gamma=2):
    losses = functional.cross_entropy(logits, labels, reduction="none")
    return ((1 - torch.exp(-losses)) ** gamma * losses).mean()


class Tempered(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(num_classes))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, logits, labels):
        self.calls += self.training
        return functional.cross_entropy(logits * self.temperature, labels)


FORMS = {
    "pil": Image.fromarray,
    "numpy": lambda pixels: pixels,
    "bytes": lambda pixels: torch.from_numpy(pixels).permute(2, 0, 1),
    "numpy_floats": lambda pixels: pixels / 255,
    "floats": v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]),
}


class Pictures(Dataset):
    def __init__(self, form="pil", named=False):
        self.form, self.named = form, named

    def __len__(self):
        return 20

    def __getitem__(self, index):
        label = ("dog", "cat")[index % 2] if self.named else np.int32(index % 2)
        if self.form == "mixed":
            return Image.fromarray(noise(index, (8 + index, 8, 3))).convert("RGB" if index else "L"), label
        return FORMS[self.form](noise(index)), label


def image_folders(root, split):
    return ImageFolder(f"{root}/{split}")


def numpy_cosine(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5 * (1 + np.cos(step / 9)))


class Noisy(Dataset):
    """Its features are draws from each global generator."""

    def __init__(self, split):
        self.count = {"train": 12, "val": 4}[split]

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return [index, random.random(), np.random.rand(), torch.rand(()).item()], index % 2


class Breaking(Dataset):
    targets = [0, 1] * 50

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return torch.ones(3) * (1 // (index - 3)), index % 2


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def shaped(how):
    pairs = list(zip(X, Y, strict=True))
    return {
        "one": TensorDataset(X, Y),
        "list": pairs,
        "dict": {"train": pairs[:20], "Validation": pairs[20:]},
        "three": (pairs[:18], pairs[18:22], pairs[22:]),
        "subsets": torch.utils.data.random_split(TensorDataset(X, Y), [16, 8]),
        "stream": Stream(),
        "loader": DataLoader(pairs),
        "arrays": (X, Y),
        "empty": [],
        "regression": TensorDataset(X, X[:, 0].abs()),
        "ragged": [(x[: 1 + number % 4], y) for number, (x, y) in enumerate(pairs)],
        "texts": [("text", y) for y in Y],
    }[how]


def unpicklable():
    dataset = TensorDataset(X, Y)
    dataset.transform = lambda inputs: inputs
    return dataset
