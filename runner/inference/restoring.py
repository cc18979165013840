"""Building a stored trial's model and task again, without its data. Only a frozen base is fetched."""

import random
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, chdir, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from runner import devices
from runner.common import targets
from runner.common.text import some_of
from runner.data.loaded import Data
from runner.data.loaders.samples import keeping_generators
from runner.devices import Device
from runner.devices.speedups import SpeedupFlags
from runner.devices.torch_private import buffer_table
from runner.errors import RequestError, TrialWarning, UnsupportedError
from runner.inference import recording
from runner.inference.loader import PreparedLoader
from runner.inference.stored_code import importing_from
from runner.models import base_weights, lora
from runner.models.building import remake_model
from runner.models.weights import read_weights
from runner.records.files import read_record
from runner.records.inference import ChosenTrial
from runner.records.outputs import OUTPUTS
from runner.records.preprocessing import Base, Preprocessing
from runner.records.result import Confusion
from runner.spec import Component, Spec
from runner.tasks import Task
from runner.tasks.building import TaskChoice, build_task, load_task_data, named_task

_SAME_CODE = "Use the code that it was trained with."


@dataclass
class Restored:
    """The model and the task are on the device, in eval mode."""

    trial: ChosenTrial
    record: Preprocessing
    device: Device
    model: nn.Module
    task: Task
    layout: torch.memory_format = torch.contiguous_format

    @property
    def spec(self) -> Spec:
        return self.trial.spec

    @cached_property
    def tokenizer(self) -> Any:
        options = self.trial.stored_model.hf
        assert options
        return options.tokenizer()

    @torch.no_grad()
    def run(self, inputs: Any) -> Any:
        with _its_code(self.trial), self.device.autocast():  # `forward` may import a module of its own.
            return self.task.infer(self.model, inputs)


def restore(trial: ChosenTrial, may_halve: bool = True) -> Restored:
    """In half precision, an adapter's base is halved as in training, unless it must run in fp32 too."""
    spec = trial.spec
    try:
        device = devices.select(spec)
    except UnsupportedError as error:
        raise RequestError(f"device={spec.device} is not available. {error}") from None
    with in_project(trial), keeping_generators():
        if spec.trains_torch_module:
            _check_importable(spec.model, "model")
        _check_importable(spec.task, "task")
        _check_importable(spec.loss, "loss")
        record = read_record(trial.folder.preprocessing_file, Preprocessing) or _from_data(trial, device)
        _seed(spec.seed)  # A model may draw tensors that its state_dict leaves out.
        data = recording.as_data(record, PreparedLoader(0, spec.batch, lambda: iter(())))
        task = build_task(spec, _task_choice(spec, record), data, device.torch)
        if trial.task_file.exists():
            load_trained(task, trial.task_file)
        if spec.trains_torch_module:
            _seed(spec.seed)
            dtype = device.dtype if spec.adapter.is_lora and may_halve else torch.float32
            facts = record.facts | task.model_arguments()
            model = _own_mlx_module(trial, facts) or _trained_model(trial, facts, dtype)
            device.place(model)
        else:
            from runner.inference.keras_model import KerasModel

            model = KerasModel(trial, data, task, device)
    return Restored(trial, record, device, model.eval(), task.eval())


@contextmanager
def in_project(trial: ChosenTrial) -> Iterator[None]:
    """The user's modules are those that the trial stored. Relative paths need it to lie in outputs/ still."""
    outputs = trial.path.parent.parent
    project = outputs.parent if outputs.name == OUTPUTS.name else Path.cwd()
    here = str(Path.cwd())
    with chdir(project):
        if str(project) not in sys.path or here not in sys.path:
            targets.search_own_folder([here])
        with _its_code(trial):
            yield


def _its_code(trial: ChosenTrial) -> AbstractContextManager[None]:
    return importing_from(trial.folder.code_dir) if trial.uses_stored_code else nullcontext()


def load_own_data(trial: ChosenTrial, device: Device) -> tuple[TaskChoice, Data]:
    """As training loaded it. Its warnings were given then."""
    spec = trial.spec.model_copy(update={"workers": 0, "model": trial.stored_model})
    with in_project(trial), warnings.catch_warnings(action="ignore", category=TrialWarning):
        return load_task_data(spec, device, SpeedupFlags(spec, device))


def load_trained(module: nn.Module, file: Path, weights: Mapping[str, Any] | None = None) -> None:
    """Unlike in fine-tuning, every layer must match."""
    weights = weights or read_weights(file)
    for path, layer in module.named_modules():
        for name, own in buffer_table(layer).items():  # `forward` may have filled in or resized a buffer.
            saved = weights.get(f"{path}.{name}".lstrip("."))
            if isinstance(saved, Tensor) and not is_lazy(own) and getattr(own, "shape", None) != saved.shape:
                setattr(layer, name, saved.to(getattr(own, "device", "cpu")))
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        cause = str(error).splitlines()[-1].strip()
        raise RequestError(f"The weights in {file} no longer fit the model: {cause} {_SAME_CODE}") from None


def _seed(seed: int) -> None:
    """As training did before it built the model, but leaving the caller's GPU generators alone."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def _own_mlx_module(trial: ChosenTrial, facts: dict[str, Any]) -> nn.Module | None:
    """None for a translated model, which is a torch module again and needs no MLX."""
    if trial.spec.framework != "mlx" or trial.spec.why_framework_missing:
        return None
    from runner.backends.mlx.building import own_module

    if module := own_module(trial.spec, facts):
        load_trained(module, trial.weights_file)
    return module


def _trained_model(trial: ChosenTrial, facts: dict[str, Any], dtype: torch.dtype) -> nn.Module:
    spec, weights = trial.spec.model, read_weights(trial.weights_file)
    base = read_record(trial.folder.base_file, Base)
    if spec.hf:
        spec = spec.model_copy(update={"revision": base.revision}) if base else trial.stored_model
    with warnings.catch_warnings(action="ignore", category=TrialWarning), redirect_stdout(None):
        model = remake_model(
            spec, facts, trial.spec.adapter, weights.keys(), dtype, needs_base=base is not None
        )
    if base and (name := base_weights.first_difference(model, base.probes)):
        key = "model.repo" if spec.hf else "model.pretrained"
        raise RequestError(
            f"The trial holds only what it trained, and the pretrained weights have changed since: {name} "
            f"differs. Put the earlier ones back, or say where they are with {key}=."
        )
    load_trained(
        model, trial.weights_file, base_weights.completed(model, weights, base.probes if base else ())
    )
    if dtype != torch.float32:
        lora.halve_base(model, dtype)
    return model


def _task_choice(spec: Spec, record: Preprocessing) -> TaskChoice:
    chosen = Component.model_validate({"name": record.task, "_target_": record.task_target})
    choice = named_task(spec) or named_task(spec.model_copy(update={"task": chosen}))
    assert choice
    return choice


def _check_importable(component: Component, role: str) -> None:
    try:
        targets.check_module(component.target)
    except RequestError:
        module = component.target.partition(".")[0]
        raise RequestError(
            f"The trial's {role} is '{component.target}', and the trial does not hold that code. "
            f"Run from the folder that has {module}.py, or install the package {module}."
        ) from None


def _from_data(trial: ChosenTrial, device: Device) -> Preprocessing:
    """The first release stored no preprocessing, so it is worked out again as training did."""
    cause = f"{trial.path} has no preprocessing.json, so it needs the data that it was trained on"
    try:
        choice, data = load_own_data(trial, device)
    except (RequestError, OSError) as error:
        raise RequestError(f"{cause}: {error} Say where it is with dataset.path= or data_dir=.") from None
    scored = read_record(trial.folder.confusion_file, Confusion)
    if scored and scored.classes != data.classes:
        raise RequestError(
            f"{cause}. It learned the classes {some_of(scored.classes)}, but the data now has "
            f"{some_of(data.classes)}."
        )
    result, samples = trial.folder.read_result(), data.train.sampler.samples
    if result and (trained := result.metrics.train_samples) not in (None, samples):
        raise RequestError(f"{cause}. That had {trained:,} training samples, and this has {samples:,}.")
    return recording.describe(choice, data)
