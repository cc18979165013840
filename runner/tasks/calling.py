"""Handing a batch's inputs, and perhaps its targets, to the parameters of a model's `forward`."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from runner.common.text import first_line, some_of
from runner.errors import RequestError, warn
from runner.records.sample_format import LENGTHS, TARGET_NAMES, Key, Padded, SampleFormat
from runner.tasks.outputs import Taken

# A first parameter of such a name takes the batch in one piece.
_WHOLE_NAMES = ("batch", "sample", "samples")


@dataclass(frozen=True)
class _Forward:
    """The defaults are those of a method that takes anything."""

    names: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    most_positional: int = 2**16
    takes_any_key: bool = True

    @property
    def takes_whole(self) -> bool:
        return bool(self.names) and self.names[0] in _WHOLE_NAMES


@dataclass
class _Call:
    forward: _Forward
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    # Whether several inputs go to one parameter, since nothing else fitted.
    is_bundled: bool = False

    @property
    def free(self) -> list[str]:
        return [name for name in self.forward.names[len(self.args) :] if name not in self.kwargs]

    @property
    def unfilled(self) -> list[str]:
        return [name for name in self.free if name in self.forward.required]


_FORWARDS: dict[type, _Forward] = {}
_WARNED: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def call_model(model: nn.Module, inputs: Any, format: SampleFormat | None = None) -> Any:
    """A tuple's members are positional arguments, and a dict's are keyword arguments, if they fit."""
    if type(inputs) is Tensor and not (format and format.only_key):
        return model(inputs)
    return _run(model, _bind(model, inputs, format), format)


def call_with_targets(
    model: nn.Module, inputs: Any, targets: Any, format: SampleFormat | None
) -> tuple[Any, Taken]:
    """The outputs, and how the model took the targets."""
    call = _bind(model, inputs, format)
    taken = None if targets is None else _add_targets(call, targets, format.target if format else None)
    return _run(model, call, format), taken


def _add_targets(call: _Call, targets: Any, key: Key | None) -> Taken:
    if named := [str(name) for name in (key, *TARGET_NAMES) if name in call.free] + call.unfilled:
        call.kwargs[named[0]] = targets
        return "required" if named[0] in call.forward.required else "optional"
    if isinstance(key, str) and call.args and isinstance(call.args[0], Mapping):
        call.args[0] = {**call.args[0], key: targets}
        return "in the batch"
    if call.forward.takes_whole and len(call.args) == 1:
        call.args[0] = (*call.args[0], targets) if call.is_bundled else (call.args[0], targets)
        return "in the batch"
    if isinstance(key, str) and call.forward.takes_any_key:
        call.kwargs[key] = targets
        return "optional"
    return None


def needs_targets(model: nn.Module, format: SampleFormat | None) -> bool:
    """Whether `forward` requires more arguments than the samples have inputs."""
    inputs = len(format.inputs) + (format.sequence is not None) if format else 1
    return len(_forward_of(model).required) > max(inputs, 1)


def may_compute_loss(model: nn.Module, format: SampleFormat | None) -> bool:
    """Whether `forward` can take targets, or speaks of a loss. Only running it can tell for sure."""
    forward, code = _forward_of(model), None
    with suppress(AttributeError):
        code = inspect.unwrap(type(model).forward).__code__
    words = str((code.co_names, code.co_varnames, code.co_consts)) if code else ""
    names = {*TARGET_NAMES, *_WHOLE_NAMES, format and format.target}
    return bool(names & {*forward.names}) or needs_targets(model, format) or "loss" in words.lower()


def _forward_of(model: nn.Module) -> _Forward:
    kind = type(model)
    if kind not in _FORWARDS:
        _FORWARDS[kind] = _Forward()
        with suppress(AttributeError, TypeError, ValueError):  # TorchScript shows no signature.
            given = list(inspect.signature(kind.forward).parameters.values())[1:]
            kinds = [parameter.kind for parameter in given]
            named = [each for each in given if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
            positional = sum(each.kind != each.KEYWORD_ONLY for each in named)
            _FORWARDS[kind] = _Forward(
                names=tuple(each.name for each in named),
                required=tuple(each.name for each in named if each.default is each.empty),
                most_positional=2**16 if inspect.Parameter.VAR_POSITIONAL in kinds else positional,
                takes_any_key=inspect.Parameter.VAR_KEYWORD in kinds,
            )
    return _FORWARDS[kind]


def _bind(model: nn.Module, inputs: Any, format: SampleFormat | None, has_lengths: bool = False) -> _Call:
    forward, key = _forward_of(model), format and format.only_key
    if isinstance(inputs, Padded):
        return _with_lengths(model, _bind(model, inputs.inputs, format, True), inputs.lengths)
    if key and (forward.takes_whole or key in forward.names):
        inputs = {key: inputs}
    if isinstance(inputs, Mapping):
        return _bind_by_name(model, forward, inputs, has_lengths)
    if type(inputs) is tuple and len(inputs) <= forward.most_positional:
        return _Call(forward, list(inputs))
    return _Call(forward, [inputs], is_bundled=type(inputs) is tuple)


def _bind_by_name(model: nn.Module, forward: _Forward, inputs: Mapping[str, Any], has_lengths: bool) -> _Call:
    taken = {key: value for key, value in inputs.items() if forward.takes_any_key or key in forward.names}
    lacking = [name for name in forward.required if name not in taken and name not in TARGET_NAMES]
    lacking = [name for name in lacking if not (has_lengths and "len" in name)]
    if taken and not lacking:
        if unused := [repr(key) for key in inputs if key not in taken]:
            _warn_once(
                model,
                f"The model's forward does not take {some_of(unused)}, so that is left out. "
                "If it should be, list it in +dataset.ignore.",
            )
        return _Call(forward, kwargs=taken)
    if forward.names and lacking in ([], [forward.names[0]]) and not inputs.keys() & {*forward.names}:
        return _Call(forward, [inputs], is_bundled=True)
    raise RequestError(
        f"The model's forward needs {some_of(lacking)}, but the samples' inputs are "
        f"{some_of(list(inputs))}. Name them alike."
    )


def _with_lengths(model: nn.Module, call: _Call, lengths: Tensor) -> _Call:
    named = [name for name in call.free if "len" in name]
    if named := named or [name for name in call.unfilled if name not in TARGET_NAMES]:
        call.kwargs[named[0]] = lengths
    elif call.args and isinstance(call.args[0], Mapping):
        call.args[0] = {**call.args[0], LENGTHS: lengths}
    else:
        _warn_once(
            model,
            "The sequences are padded with zeros at their end, and the model is not told their lengths. "
            "Unless it ignores padding, its outputs depend on the batch: give forward a parameter lengths.",
        )
    return call


def _run(model: nn.Module, call: _Call, format: SampleFormat | None) -> Any:
    try:
        return model(*call.args, **call.kwargs)
    except (TypeError, AttributeError) as error:
        if not (call.is_bundled and format and len(format.inputs) > 1) or call.forward.takes_whole:
            raise
        raise RequestError(
            f"The model takes one input, and failed on the samples' {some_of(list(map(repr, format.inputs)))}"
            f" together ({first_line(error)[:120]}). Say what is no input with +dataset.ignore=[...], "
            "or which is the target with +dataset.target=."
        ) from error


def _warn_once(model: nn.Module, sentence: str) -> None:
    if not torch.compiler.is_compiling() and sentence not in _WARNED.setdefault(model, set()):
        _WARNED[model].add(sentence)
        warn(sentence)
