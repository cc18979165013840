"""Building the data, the task, the model and the step of a PyTorch trial."""

import random
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.backends.torch.activations import manage_activations
from runner.backends.torch.closure_step import ClosureStep, needs_closure
from runner.backends.torch.distributed_step import DistributedStep
from runner.backends.torch.evaluation import eval_mode
from runner.backends.torch.model_state import Snapshot
from runner.backends.torch.step import Step
from runner.data.loaded import Data
from runner.data.loaders.collating_loader import NestLoader
from runner.data.loaders.samples import keeping_generators, seed_generators
from runner.data.loaders.stream_loader import StreamLoader
from runner.data.loaders.token_loader import LabelledTextLoader
from runner.data.loading import avoid_single_sample
from runner.devices import Device
from runner.devices.speedups import SpeedupFlags
from runner.devices.torch_private import BatchNormBase, tree_map
from runner.distributed.process_group import ProcessGroup
from runner.errors import RequestError, UnsupportedError, warn
from runner.models.building import make_model
from runner.models.lora import halve_base
from runner.optim.decay import with_decay_for
from runner.optim.optimizers import build_optimizer, has_modes, limit_speedups
from runner.spec import Spec
from runner.spec.components import ModelSpec
from runner.spec.fine_tuning import AdapterSpec
from runner.tasks import Task
from runner.tasks.building import TaskChoice, build_task, let_model_decide

_MIN_FILTERS_FOR_CHANNELS_LAST = 32


def build_model(
    settings: ModelSpec,
    seed: int,
    data: Data,
    task: Task,
    device: Device,
    adapter: AdapterSpec | None = None,
    base_dtype: torch.dtype = torch.float32,
) -> nn.Module:
    """On the CPU, so that a seed gives the same first weights on every device."""
    _seed(seed)
    run = partial(_dry_run, data, device, task)
    return make_model(settings, data.facts | task.model_arguments(), run, adapter, base_dtype)


def build_model_and_task(
    spec: Spec, choice: TaskChoice, data: Data, device: Device
) -> tuple[nn.Module, Task]:
    _seed(spec.seed)
    task = build_task(spec, choice, data, device.torch)
    # `mode=inference` also runs the same model in fp32, to compare.
    base_dtype = device.dtype if spec.adapter.is_lora and spec.mode == "train" else torch.float32
    model = build_model(spec.model, spec.seed, data, task, device, spec.adapter, base_dtype)

    def run_without_a_trace(candidate: Task) -> Any:
        before = Snapshot(model)
        try:
            with torch.no_grad(), keeping_generators(), eval_mode(model):
                return _dry_run(data, device, candidate, model)
        finally:
            before.restore()

    # transformers' own loss would ignore `loss`, and the head was chosen for the task anyway.
    has_changed = not spec.model.hf and let_model_decide(spec, choice, data, model, run_without_a_trace)
    with eval_mode(model):
        task.check_model(model)
    if base_dtype != torch.float32:
        halve_base(model, base_dtype)
    if has_changed or list(task.parameters()):
        # The model needed the task, but the task's weights are drawn second, as a script's loss's are.
        task = build_task(spec, choice, data, device.torch)
    return model, task


def _dry_run(data: Data, device: Device, task: Task, model: nn.Module) -> Any:
    """The outputs of a model on the CPU, for two samples."""
    with keeping_generators():
        batch = device.receive_batch(data.train.head(next(data.train.batches(0)), 2))
    before = Snapshot(task)
    try:
        with eval_mode(task):
            inputs, _ = task.split(data.train.prepare(batch, torch.contiguous_format))
            return task.run_model(model, tree_map(lambda x: x.cpu() if isinstance(x, Tensor) else x, inputs))
    finally:
        before.restore()


def build_step(
    spec: Spec,
    choice: TaskChoice,
    data: Data,
    device: Device,
    flags: SpeedupFlags,
    process_group: ProcessGroup,
) -> Step:
    model, task = build_model_and_task(spec, choice, data, device)
    has_batch_norm = any(isinstance(layer, BatchNormBase) and layer.training for layer in model.modules())
    if has_batch_norm:
        avoid_single_sample(data.train)
    keep_float64(model, data, device.spec.precision)
    if hasattr(model, "training_step") and type(task).run_model is Task.run_model:
        warn(
            "The model's training_step was not used: the task called forward and computed its own loss. "
            "To use it, write a task whose run_model calls it."
        )
    if task.guesses_denominator and data.train.sampler.accumulation > 1:
        warn(
            "The loss is taken to be a mean over samples. If it is one over tokens or boxes, a step's parts "
            "do not add up to one large batch. Say which with +task.denominator=samples, or name a function "
            "that counts what the loss divides by."
        )
    if isinstance(data.train, StreamLoader) and len(set(process_group.all_gather(data.fingerprint))) > 1:
        raise RequestError(
            "The stream gives each process other samples, but the runner deals out the batches itself. "
            "Give all the same: seed it, and do not split it by rank."
        )
    device.place(model)

    if not flags.asked["cuda_graph"]:
        if not task.supports_cuda_graphs:
            flags.leave_out("cuda_graph", "a graph would freeze any Python state of your task")
        elif not spec.loss.is_torchs_own:
            flags.leave_out("cuda_graph", "a graph would freeze any Python state of your loss")
    if process_group.size > 1:
        flags.leave_out("cuda_graph", "the step is shared among processes")
    limit_speedups(spec, flags)
    layout = choose_layout(model, data, flags)
    activations = manage_activations(model, spec, device, flags, spec.stop_after)
    optimizer = build_optimizer(with_decay_for(spec, data.train.sampler.samples), model, task, device, flags)
    if has_modes(optimizer) and has_batch_norm:
        warn(
            f"{spec.optimizer.name} is evaluated with its averaged weights, but BatchNorm's statistics are "
            "those of the training weights. The scores may be too low: prefer GroupNorm or LayerNorm."
        )

    parts = (model, task, optimizer, data.train, device, activations, layout, spec.clip)
    if needs_closure(optimizer):
        if process_group.size > 1:
            raise UnsupportedError(f"{type(optimizer).__name__} needs processes=1.")
        flags.leave_out("split_by_length", "the optimizer computes the loss again")
        return ClosureStep(*parts)
    if process_group.size == 1:
        step = Step(*parts)
    else:
        if not process_group.is_leader:  # Or each process would drop out the same units.
            seed_generators((spec.seed + 1_000_003 * process_group.rank) % 2**32)
        step = DistributedStep(*parts, process_group.gradient_group(device.kind))
    _split_by_length(step, spec, flags, has_batch_norm)
    return step


def _split_by_length(step: Step, spec: Spec, flags: SpeedupFlags, has_batch_norm: bool) -> None:
    if not isinstance(step.loader, LabelledTextLoader):
        flags.leave_out("split_by_length", "it is for the labelled texts of model=hf")
        return
    if flags["compile"]:
        flags.leave_out("split_by_length", "the compiler needs batches of one size")
    is_per_sample = spec.task.target.startswith("runner.") and spec.loss.is_torchs_own and not has_batch_norm
    if not (is_per_sample or flags.asked["split_by_length"]):
        flags.leave_out("split_by_length", "a sample's loss may depend on the others in its batch")
    if flags["split_by_length"]:
        step.subdivide = step.loader.split_by_length


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def keep_float64(model: nn.Module, data: Data, precision: str) -> None:
    """A model that is all float64 gets its data in float64."""
    if any(parameter.dtype != torch.float64 for parameter in model.parameters()):
        return
    if precision != "fp32":
        raise UnsupportedError(f"precision={precision} has no effect on a float64 model. Leave it out.")
    for loader in (data.train, data.val, data.test):
        if isinstance(loader, NestLoader):
            loader.float_type = torch.float64


def choose_layout(model: nn.Module, data: Data, flags: SpeedupFlags) -> torch.memory_format:
    """Also converts the model to it."""
    filters = [len(parameter) for parameter in model.parameters() if parameter.ndim == 4]
    has_3d_filters = any(tensor.ndim == 5 for tensor in (*model.parameters(), *model.buffers()))
    if not filters or has_3d_filters or len(data.input_shape) != 3:
        flags.leave_out("channels_last", "it is for models of 2-D convolutions")
    elif max(filters) < _MIN_FILTERS_FOR_CHANNELS_LAST and not flags.asked["channels_last"]:
        flags.leave_out("channels_last", "it slows convolutions this narrow")
    if not flags["channels_last"]:
        return torch.contiguous_format
    model.to(memory_format=torch.channels_last)
    return torch.channels_last
