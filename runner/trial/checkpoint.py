"""resume.pt: all that a new process needs to take the very next step of a trial."""

import pickle
import random
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.backends.torch.evaluation import Score
from runner.common.redaction import hide_secrets
from runner.common.text import some_of
from runner.errors import RequestError, warn
from runner.records.outputs import replacing
from runner.records.result import Metrics, Result
from runner.trial.loop import Loop

State = dict[str, Any]

_FORMAT = 1
_PROGRESS = (
    *("steps", "epoch_seconds", "epoch_started", "epoch_rng_state"),
    *("eval_seconds", "best_loss", "best_accuracy", "reached"),
)
_OF_EACH_RANK = ("parts", "random")
# How the optimizer runs in this process, as against what it has learned.
_OWN_OPTIONS = ("fused", "foreach", "capturable")


def write(file: Path, loop: Loop, result: Result) -> None:
    step, device = loop.setup.engine.step, loop.setup.device
    _, words, *rest = np.random.get_state()
    state = {
        "format": _FORMAT,
        "result": hide_secrets(result.model_dump_json()),
        "model": step.model.state_dict(),
        "unsaved_buffers": _unsaved_buffers(step.model),
        "data": loop.setup.data.fingerprint,
        "optimizer": _plain(step.optimizer.state_dict()),
        "scaler": step.scaler.state_dict(),
        "first_gradient_norm": step.first_gradient_norm,
        "parts": {name: _plain(part.state_dict()) for name, part in _parts(loop).items()},
        "progress": {name: getattr(loop, name) for name in _PROGRESS},
        "score": loop.score and asdict(loop.score),
        "random": {
            "python": random.getstate(),
            "numpy": ("MT19937", np.asarray(words).tolist(), *rest),
            "device": device.kind,
            "torch": device.rng_state(),
        },
    }
    process_group = loop.setup.process_group
    if process_group.size > 1:
        state["ranks"] = process_group.gather({name: state[name] for name in _OF_EACH_RANK})
    if process_group.leads:
        with replacing(file) as scratch, scratch.open("wb") as opened:
            torch.save(state, opened)
        if refused := torch.serialization.get_unsafe_globals_in_checkpoint(file):
            warn(
                f"The trial cannot be resumed: its state holds {some_of(sorted(refused))}. "
                "Have your state_dict() return only tensors and plain values."
            )
    process_group.wait()


def read(file: Path) -> State | None:
    try:
        state: State = torch.load(file, map_location="cpu", weights_only=True)
        found = state["format"]
    except FileNotFoundError:
        return None
    except (OSError, RuntimeError, EOFError, LookupError, TypeError, ValueError, pickle.UnpicklingError):
        warn(
            f"{file.name} was cut off, damaged, or more than tensors and plain values. The trial began again."
        )
        return None
    if found != _FORMAT:
        raise RequestError(f"{file} was written by a later version of runner. Upgrade it.")
    return state


def restore(loop: Loop, state: State) -> bool:
    """Whether it could be done. If not, nothing was changed."""
    step, device = loop.setup.engine.step, loop.setup.device
    if _shapes(state["model"]) != _shapes(step.model.state_dict()):
        warn("The model has changed since the trial was stopped, so the trial began again.")
        return False
    if state.get("data") not in (None, loop.setup.data.fingerprint):
        warn("The data has changed since the trial was stopped, so the trial began again.")
        return False
    if "ranks" in state:
        state = state | state["ranks"][loop.setup.process_group.rank]
    step.model.load_state_dict(state["model"])
    for name, buffer in _unsaved_buffers(step.model).items():
        if (saved := state["unsaved_buffers"].get(name)) is not None and saved.shape == buffer.shape:
            buffer.copy_(saved)
    _restore_optimizer(step.optimizer, state["optimizer"])
    step.scaler.load_state_dict(state["scaler"])
    step.first_gradient_norm = state["first_gradient_norm"]
    for name, part in _parts(loop).items():
        if name in state["parts"]:
            part.load_state_dict(state["parts"][name])
    for name, value in state["progress"].items():
        setattr(loop, name, value)
    loop.score = state["score"] and Score(**state["score"])

    generators = state["random"]
    random.setstate(generators["python"])
    np.random.set_state(generators["numpy"])
    if generators["device"] == device.kind:
        device.set_rng_state(generators["torch"])
    return True


def add_earlier(metrics: Metrics, earlier: Metrics) -> None:
    """Fold in the figures that a process keeps only for itself."""
    for name in ("peak_memory_bytes", "peak_rss_bytes"):
        if peak := getattr(earlier, name):
            setattr(metrics, name, max(peak, getattr(metrics, name) or 0))
    if earlier.compile_seconds and metrics.warmup_seconds is not None:
        metrics.compile_seconds = (metrics.compile_seconds or 0) + earlier.compile_seconds
        metrics.warmup_seconds = max(0, metrics.warmup_seconds - earlier.compile_seconds)


def _plain(state: Any) -> Any:
    """NumPy's numbers, which a schedule easily leaves in the rate, would not load with `weights_only`."""
    if type(state) is dict:
        return {key: _plain(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(_plain, state))
    return state.item() if isinstance(state, np.generic) else state


def _parts(loop: Loop) -> dict[str, Any]:
    """Whatever else has a state: our meters, and any schedule, loss or hook that offers one."""
    parts = {
        "curve": loop.curve,
        "stopwatch": loop.stopwatch,
        "schedule": loop.setup.schedule,
        "activations": loop.setup.activations,
        "loss": getattr(loop.setup.engine.step, "loss", None),
        **{f"hooks.{name}": hook for name, hook in loop.hooks.objects.items()},
    }
    return {name: part for name, part in parts.items() if hasattr(part, "load_state_dict")}


def _restore_optimizer(optimizer: torch.optim.Optimizer, saved: State) -> None:
    for group, own in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        group.update({name: own[name] for name in _OWN_OPTIONS if name in own})
        # Under a CUDA graph the rate is a tensor on the GPU, and otherwise a number.
        if group.get("lr") is not None:
            rate = float(group["lr"])
            group["lr"] = own["lr"].fill_(rate) if isinstance(own["lr"], Tensor) else rate
    optimizer.load_state_dict(saved)
    # A fused optimizer walks a parameter and its state in step, whatever their strides.
    for parameter, kept in optimizer.state.items():
        for name, value in kept.items():
            if isinstance(value, Tensor) and value.ndim > 1 and value.shape == parameter.shape:
                kept[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _unsaved_buffers(model: nn.Module) -> dict[str, Tensor]:
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name not in saved}


def _shapes(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in weights.items()}
