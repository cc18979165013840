"""Small datasets for the tasks whose targets are numbers, labels or one of two classes."""

import torch
from torch.utils.data import TensorDataset

TRAIN, VAL = 90, 60


def arrays(kind, is_noise=False, seed=0):
    """Inputs, and targets that depend on them unless `is_noise`."""
    generator = torch.Generator().manual_seed(seed)
    inputs, others = torch.randn(2, TRAIN + VAL, 5, generator=generator)
    signal = (others if is_noise else inputs)[:, :3] + 0.3 * others[:, 2:]
    return inputs, {
        "number": signal[:, 0],
        "numbers": signal,
        "labels": (signal > torch.tensor([0, 0.5, -0.5])).float(),
        "binary": (signal[:, 0] > 0.2).long(),
    }[kind]


def datasets(kind):
    inputs, targets = arrays(kind)
    return TensorDataset(inputs[:TRAIN], targets[:TRAIN]), TensorDataset(inputs[TRAIN:], targets[TRAIN:])


def use(kind):
    """Overrides that train a linear model on these data."""
    data = ("~dataset", f"++dataset._target_={__name__}.datasets", f"++dataset.kind={kind}")
    return (*data, "model=mlp", "model.hidden=[]", *(["+model.num_classes=1"] if kind == "binary" else []))
