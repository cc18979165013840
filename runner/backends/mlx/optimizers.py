"""torch's optimizers, term for term. MLX's own differ: its Adam, for one, corrects no bias by default."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import mlx.core as mx

Moments = dict[str, mx.array]
# A parameter group's settings. Flags and zeros are plain, so that they cost nothing in a compiled step.
Options = dict[str, Any]

_FLAGS = ("nesterov", "amsgrad", "maximize", "decoupled_weight_decay")
_NUMBERS = ("momentum", "dampening", "weight_decay", "eps")


class Rule(NamedTuple):
    # The names of the moments that a parameter group needs.
    moments: Callable[[Mapping[str, Any]], list[str]]
    # From a gradient, its moments, the options and the step's number from 1. It sets the moments.
    direction: Callable[[mx.array, Moments, Options, mx.array], mx.array]


def options_of(group: Mapping[str, Any]) -> Options:
    """They are read anew for each step, since a scheduler may change any of them."""
    numbers = {key: float(group[key]) for key in _NUMBERS if key in group}
    # How far an average moves in a step. Taken from 1 in float32, it would be off in the fifth digit.
    decays = group.get("betas") or [group[key] for key in ("rho",) if key in group]
    return (
        {key: bool(group.get(key)) for key in _FLAGS}
        | {key: mx.array(value) if value else None for key, value in numbers.items()}
        | {"lr": mx.array(float(group["lr"])), "paces": [mx.array(1 - float(decay)) for decay in decays]}
    )


def update(
    rule: Rule, weight: mx.array, gradient: mx.array, moments: Moments, options: Options, step: mx.array
) -> tuple[mx.array, Moments]:
    gradient, moments = -gradient if options["maximize"] else gradient, dict(moments)
    if (decay := options["weight_decay"]) is not None:
        if options["decoupled_weight_decay"]:
            weight = weight * (1 - options["lr"] * decay)
        else:
            gradient = gradient + decay * weight
    return weight - options["lr"] * rule.direction(gradient, moments, options, step), moments


def _or_zero(option: mx.array | None) -> Any:
    return 0 if option is None else option


def _average(moments: Moments, name: str, value: mx.array, pace: mx.array) -> mx.array:
    moments[name] = moments[name] + pace * (value - moments[name])
    return moments[name]


def _sgd(gradient: mx.array, moments: Moments, options: Options, step: mx.array) -> mx.array:
    if (momentum := options["momentum"]) is None or not moments:
        return gradient
    damped = gradient if options["dampening"] is None else gradient * (1 - options["dampening"] * (step > 1))
    velocity: mx.array = momentum * moments["velocity"] + damped
    moments["velocity"] = velocity
    return gradient + momentum * velocity if options["nesterov"] else velocity


def _adam(gradient: mx.array, moments: Moments, options: Options, step: mx.array) -> mx.array:
    first, second = options["paces"]
    mean, square = (
        _average(moments, "mean", gradient, first),
        _average(moments, "square", gradient * gradient, second),
    )
    if options["amsgrad"]:
        square = moments["highest"] = mx.maximum(moments["highest"], square)
    mean_bias, square_bias = (-mx.expm1(step * mx.log1p(-pace)) for pace in (first, second))
    direction: mx.array = mean / mean_bias / (mx.sqrt(square / square_bias) + _or_zero(options["eps"]))
    return direction


def _adadelta(gradient: mx.array, moments: Moments, options: Options, step: mx.array) -> mx.array:
    (pace,), eps = options["paces"], _or_zero(options["eps"])
    square = _average(moments, "square", gradient * gradient, pace)
    direction = mx.sqrt(moments["change"] + eps) / mx.sqrt(square + eps) * gradient
    _average(moments, "change", direction * direction, pace)
    return direction


_ADAM = Rule(lambda group: ["mean", "square", *["highest"] * group["amsgrad"]], _adam)
RULES = {
    "torch.optim.SGD": Rule(lambda group: ["velocity"] * bool(group["momentum"]), _sgd),
    "torch.optim.Adam": _ADAM,
    "torch.optim.AdamW": _ADAM,
    "torch.optim.Adadelta": Rule(lambda group: ["square", "change"], _adadelta),
}
