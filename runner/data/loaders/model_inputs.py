"""The type and shape in which a model gets the samples of an array that does not hold images."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.loaders.samples import keeping_generators
from runner.data.sources.arrays import MAX_EXACT_FLOAT
from runner.data.sources.cache import Samples
from runner.errors import warn
from runner.spec import factories
from runner.spec.data import DataSpec


@dataclass(frozen=True)
class Cast:
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __call__(self, sample: Tensor) -> Tensor:
        return sample.to(self.dtype).view(self.shape)


def model_facts(shape: tuple[int, ...], classes: int) -> dict[str, Any]:
    """What a model's factory may ask for, by naming it as a parameter."""
    facts = {
        "num_classes": classes,
        "in_channels": shape[0],
        "in_features": math.prod(shape),
        "input_shape": shape,
    }
    return facts | {"image_size": shape[1]} if len(shape) == 3 and shape[1] == shape[2] else facts


def choose_cast(samples: Samples, classes: int, spec: DataSpec) -> Cast:
    """The first type and shape that the model accepts, found by trying each on a copy of the model.

    nn.Linear needs floats, nn.Embedding needs integers, and nn.Conv2d needs a channel dimension.
    """
    shape, largest = samples.shape, samples.facts.get("largest", 0)
    floats = Cast(shape, torch.float32)
    casts = [floats]
    if samples.dtype.kind == "i":
        casts.insert(0 if largest > MAX_EXACT_FLOAT else 1, Cast(shape, torch.int64))
    if len(shape) == 2:
        casts.append(Cast((1, *shape), torch.float32))
    chosen = floats
    if len(casts) > 1 and spec.trains_torch_module:
        # Some models insist on their batch size, but two samples are much cheaper to try.
        attempts = ((cast, batch) for batch in (2, spec.batch) for cast in casts)
        chosen = next((cast for cast, batch in attempts if _accepts(spec, cast, classes, batch)), floats)

    if chosen.shape != shape:
        warn(f"{spec.model.name} cannot take samples of shape {shape}, so it gets them as {chosen.shape}.")
    if chosen.dtype.is_floating_point and largest > MAX_EXACT_FLOAT:
        warn(
            f"{spec.model.name} gets the whole numbers as float32, which rounds values as large as "
            f"{largest}. Subtract an offset from such columns."
        )
    return chosen


def _accepts(spec: DataSpec, cast: Cast, classes: int, batch: int) -> bool:
    try:
        with keeping_generators():
            model: nn.Module = factories.build(
                spec.model, **model_facts(cast.shape, classes), pretrained=False
            )
            with torch.no_grad():
                model.eval()(torch.zeros(batch, *cast.shape, dtype=cast.dtype))
    except Exception:  # If the model accepts nothing, building it for the trial reports why.
        return False
    return True
