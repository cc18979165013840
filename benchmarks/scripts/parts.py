"""The data, models and optimizer that runner's defaults give."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import CosineAnnealingLR

Split = tuple[Tensor, Tensor]

_TRAIN_SAMPLES = 1438


def digits() -> tuple[Split, Split]:
    """The file is read directly, as runner reads it, because importing scikit-learn takes a second."""
    file = Path(find_spec("sklearn").origin).parent / "datasets" / "data" / "digits.csv.gz"
    table = torch.from_numpy(np.random.RandomState(0).permutation(np.loadtxt(file, "f4", delimiter=",")))
    pixels = nn.functional.interpolate(table[:, :64].view(-1, 1, 8, 8) / 16, size=32, mode="bilinear")
    images, labels = ((pixels - 0.305) / 0.315).repeat(1, 3, 1, 1), table[:, 64].long()
    train, val = zip(images.split(_TRAIN_SAMPLES), labels.split(_TRAIN_SAMPLES), strict=True)
    return train, val


def build(name: str, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    if name == "mlp":
        hidden = (nn.Linear(3072, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU())
        return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))
    from torchvision.models import get_model

    return get_model(name, num_classes=10).to(memory_format=torch.channels_last)


def optimizer_and_schedule(model: nn.Module, steps: int) -> tuple[torch.optim.Optimizer, CosineAnnealingLR]:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return optimizer, CosineAnnealingLR(optimizer, steps)
