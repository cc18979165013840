"""resume.pt: all that a new process needs to take the very next step of a trial."""

import json
import pickle
import random
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter

from runner.backends.base import Backend, State
from runner.common.redaction import without_secrets
from runner.common.text import some_of
from runner.errors import RequestError, warn
from runner.records.files import replacing
from runner.records.outputs import TrialFolder
from runner.records.result import Result
from runner.trial.checkpoint_formats import FORMAT, upgrade
from runner.trial.hooks import Hooks
from runner.trial.loop import Loop
from runner.trial.state import TrainState


def write(file: Path, state: TrainState, backend: Backend, hooks: Hooks, result: Result) -> None:
    """Every process must call it."""
    content = _gather(state, backend, hooks, result)
    if content and (refused := _save(content, file)):
        warn(
            f"The trial cannot be resumed: its state holds {some_of(sorted(refused))}. "
            "Have your state_dict() return only tensors and plain values."
        )
    backend.process_group.barrier()


def write_final(folder: TrialFolder, loop: Loop, result: Result, max_bytes: int) -> None:
    """Keep what `continue` needs, if it is small enough. Every process must call it."""
    content = _gather(loop.state, loop.backend, loop.hooks, result)
    if content is None or _bytes_in(content) > max_bytes:
        return
    is_whole = False
    try:
        folder.state_dir.mkdir(exist_ok=True)
        loop.best_weights.copy_to(folder.state_dir)
        is_whole = not _save(content, folder.state_dir / folder.resume_file.name)
    finally:
        if not is_whole:
            shutil.rmtree(folder.state_dir, ignore_errors=True)


def _gather(state: TrainState, backend: Backend, hooks: Hooks, result: Result) -> State | None:
    """Only the leader gets the content."""
    group = backend.process_group
    _, words, *rest = np.random.get_state()
    own = {
        "parts": {name: _plain(part.state_dict()) for name, part in _stateful_parts(backend, hooks).items()},
        "random": {
            "python": random.getstate(),
            "numpy": ("MT19937", np.asarray(words).tolist(), *rest),
            "device": backend.device.kind,
            "torch": backend.device.rng_state(),
        },
    }
    ranks = group.all_gather(own)
    if not group.is_leader:
        return None
    return {
        "format": FORMAT,
        "result": json.dumps(without_secrets(result.model_dump(mode="json"))),
        "data": backend.data.fingerprint,
        "train_state": _plain(TypeAdapter(TrainState).dump_python(state, warnings=False)),
        "backend": _plain(backend.state_dict()),
        "ranks": ranks,
    }


def _save(content: State, file: Path) -> list[str]:
    """Returns the names of the classes in it that `read` would refuse."""
    with replacing(file) as scratch, scratch.open("wb") as opened:
        torch.save(content, opened)
    return torch.serialization.get_unsafe_globals_in_checkpoint(file)


def _bytes_in(state: Any) -> int:
    if isinstance(state, dict | list | tuple):
        return sum(map(_bytes_in, state.values() if isinstance(state, dict) else state))
    return state.numel() * state.element_size() if isinstance(state, torch.Tensor) else 0


def read(file: Path) -> State | None:
    try:
        saved: State = torch.load(file, map_location="cpu", weights_only=True)
        found = saved["format"]
    except FileNotFoundError:
        return None
    except (OSError, RuntimeError, EOFError, LookupError, TypeError, ValueError, pickle.UnpicklingError):
        warn(
            f"{file.name} was cut off, damaged, or more than tensors and plain values. The trial began again."
        )
        return None
    if found not in range(1, FORMAT + 1):
        raise RequestError(f"{file} was written by a later version of runner. Upgrade it.")
    return upgrade(saved)


def restore(saved: State, backend: Backend, hooks: Hooks, may_begin_again: bool = True) -> TrainState | None:
    """Returns None, and changes nothing, if the trial has to begin again."""
    has_other_data = saved["data"] not in (None, backend.data.fingerprint)
    if has_other_data or not backend.load_state_dict(saved["backend"]):
        cause = f"The {'data' if has_other_data else 'model'} has changed since the trial"
        if not may_begin_again:
            raise RequestError(f"{cause} ended, so it cannot go on. Put it back, or use `rerun`.")
        warn(f"{cause} was stopped, so the trial began again.")
        return None
    own = saved["ranks"][backend.process_group.rank]
    for name, part in _stateful_parts(backend, hooks).items():
        if name in own["parts"]:
            part.load_state_dict(own["parts"][name])
    generators = own["random"]
    random.setstate(generators["python"])
    np.random.set_state(generators["numpy"])
    if generators["device"] == backend.device.kind:
        backend.device.set_rng_state(generators["torch"])
    return TypeAdapter(TrainState).validate_python(saved["train_state"])


def _stateful_parts(backend: Backend, hooks: Hooks) -> dict[str, Any]:
    parts = backend.stateful_parts() | {f"hooks.{name}": hook for name, hook in hooks.objects.items()}
    return {name: part for name, part in parts.items() if hasattr(part, "load_state_dict")}


def _plain(state: Any) -> Any:
    """NumPy's numbers, which a schedule easily leaves in the rate, would not load with `weights_only`."""
    if type(state) is dict:
        return {key: _plain(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(_plain, state))
    return state.item() if isinstance(state, np.generic) else state
