"""A fine-tuned model's frozen, pretrained weights, which its files leave out.

They are loaded again from where they came from. A few values of each stand in for them, and show whether that
source has changed.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_ATTRIBUTE = "_base_probes"
_PROBES = 8

# By the weight's name.
Probes = dict[str, list[float]]


def mark(model: nn.Module, fresh: Collection[str]) -> None:
    """`fresh` names the layers and weights that did not come from the source."""
    probes = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        plain = name.replace(".base_layer.", ".")
        if not (weight.requires_grad or plain in fresh or plain.rpartition(".")[0] in fresh):
            probes[name] = _probe(weight)
    vars(model)[_ATTRIBUTE] = probes


def probes_of(model: nn.Module) -> Probes:
    """Without any weight that a hook has thawed or changed since."""
    marked, weights = vars(model).get(_ATTRIBUTE, {}), dict(model.named_parameters(remove_duplicate=False))
    return {
        name: probes
        for name, probes in marked.items()
        if name in weights and not weights[name].requires_grad and _matches(weights[name], probes)
    }


def trained_state(model: nn.Module) -> dict[str, Any]:
    state = model.state_dict()
    for name in probes_of(model):
        state.pop(name, None)
    return state


def first_difference(model: nn.Module, probes: Probes) -> str | None:
    weights = dict(model.named_parameters(remove_duplicate=False))
    return next(
        (name for name in probes if not (name in weights and _matches(weights[name], probes[name]))), None
    )


def completed(model: nn.Module, trained: Mapping[str, Any], left_out: Collection[str]) -> Mapping[str, Any]:
    """The whole state_dict, with what was left out taken from the model."""
    own = model.state_dict()
    return {**{name: own[name] for name in left_out}, **trained} if left_out else trained


def _probe(weight: Tensor) -> list[float]:
    values = weight.detach().flatten()
    return values[:: len(values) // _PROBES | 1].float().tolist()


def _matches(weight: Tensor, probes: list[float]) -> bool:
    """Either side may have been rounded to half precision."""
    now, before = torch.tensor(_probe(weight)), torch.tensor(probes)
    return any(torch.equal(now.to(half), before.to(half)) for half in (torch.bfloat16, torch.float16))
