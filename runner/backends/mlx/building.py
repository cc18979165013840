"""Building the model, the task and the step of an MLX trial, from the parts of a PyTorch one."""

from itertools import chain, count, islice
from typing import Any

import mlx.core as mx
import torch
from mlx.nn.layers.base import Module
from torch import nn

from runner.backends.mlx.device import why_no_compiler
from runner.backends.mlx.limits import SPEEDUPS
from runner.backends.mlx.network import Network
from runner.backends.mlx.next_tokens import NextTokenNetwork
from runner.backends.mlx.optimizers import RULES
from runner.backends.mlx.own_module import OwnModule, OwnNetwork
from runner.backends.mlx.step import Step
from runner.backends.torch.building import build_model_and_task
from runner.data.loaded import Data
from runner.data.loaders.samples import keeping_generators, seed_generators
from runner.data.loaders.token_loader import TokenLoader
from runner.data.loading import avoid_single_sample
from runner.devices import Device
from runner.devices.base import Batch, shapes_of
from runner.devices.speedups import SpeedupFlags
from runner.devices.torch_private import BatchNormBase
from runner.errors import RequestError, UnsupportedError, warn
from runner.models.traits import traits_of
from runner.optim.decay import with_decay_for
from runner.optim.optimizers import build_optimizer
from runner.spec import Spec, factories
from runner.tasks import Task
from runner.tasks.building import TaskChoice, build_task, load_task_data
from runner.tasks.causal_lm import CausalLanguageModel

_MAX_SURVEYED_BATCHES = 5000


def load_data(spec: Spec, host: Device) -> tuple[TaskChoice, Data, SpeedupFlags]:
    flags = SpeedupFlags(spec, host)
    # Texts are padded to few widths, as for torch's compiler, since each width needs a translation.
    flags.on |= dict.fromkeys(flags.on.keys() - SPEEDUPS, False) | {"compile": True}
    choice, data = load_task_data(spec, host, flags)
    flags.on["compile"] = spec.compile
    return choice, data, flags


def own_module(spec: Spec, facts: dict[str, Any]) -> OwnModule | None:
    """None unless the model's factory returns an `mlx.nn.Module`."""
    if traits_of(spec.model.target).is_built_in or spec.model.hf:
        return None
    mx.random.seed(spec.seed)
    seed_generators(spec.seed % 2**32)
    made = factories.build(spec.model, **facts, pretrained=False, freeze=spec.model.freeze)
    return OwnModule(made) if isinstance(made, Module) else None


def build_network(spec: Spec, choice: TaskChoice, data: Data, host: Device) -> Network:
    task = build_task(spec, choice, data, host.torch)
    if own := own_module(spec, data.facts | task.model_arguments()):
        if spec.model.pretrained or spec.model.freeze or spec.adapter.is_lora:
            raise UnsupportedError(
                "model.pretrained, model.freeze and adapter are for torch models. "
                "Call load_weights and freeze where you build the mlx.nn.Module."
            )
        network: Network = OwnNetwork(own, task, host.dtype)
    else:
        kind = NextTokenNetwork if isinstance(task, CausalLanguageModel) else Network
        network = kind(*build_model_and_task(spec, choice, data, host), host.dtype)
    if "mlx" not in network.task.frameworks or list(network.task.parameters()):
        raise UnsupportedError(
            "MLX cannot train a model that computes its own loss, or a loss with parameters. "
            "Use framework=torch."
        )
    if _has_batch_norm(network.model):
        avoid_single_sample(data.train)
    return network


def build_step(spec: Spec, network: Network, data: Data, host: Device, flags: SpeedupFlags) -> Step:
    with keeping_generators():
        few = data.train.head(next(data.train.batches(0)), 2)
        with_gradients = network.rehearse(*prepare(few, data, network.task))
    trained = [
        p for name, p in network.model.named_parameters() if p.requires_grad and name in with_gradients
    ]
    if not trained:
        raise RequestError("The loss depends on none of the model's trained weights. Check its forward.")
    if any(parameter.dtype != torch.float32 for parameter in trained):
        raise UnsupportedError(
            "MLX trials train weights in float32. Convert them, and set precision instead."
        )
    if flags["compile"] and (reason := why_no_compiler()):
        flags.leave_out("compile", reason)
    settings = with_decay_for(spec, data.train.sampler.samples)
    optimizer = build_optimizer(settings, network.model, network.task, host, flags)
    rule = RULES[spec.optimizer.target]
    return Step(
        network,
        optimizer,
        rule,
        with_gradients,
        seed=spec.seed,
        clip=spec.clip,
        compiles=flags["compile"],
        ema=spec.ema,
    )


def choose_blocks(spec: Spec, network: Network) -> list[str] | None:
    if spec.activations != "recompute":
        return None
    if not (names := network.recompute(spec.offload.blocks)):
        warn("Nothing was recomputed: the model has no blocks of layers. Group its layers in modules.")
    return names or None


def batch_of_each_shape(data: Data, task: Task, steps: int) -> list[tuple[Any, Any]]:
    """Where texts vary in width. They are quick to look through, so that all can be translated in warm-up."""
    loader = data.train
    if loader.has_fixed_shapes or not isinstance(loader, TokenLoader):
        return []
    batches = chain.from_iterable(map(loader.batches, count()))
    with keeping_generators():
        surveyed = islice(batches, min(steps * loader.sampler.accumulation, _MAX_SURVEYED_BATCHES))
        return [prepare(batch, data, task) for batch in {shapes_of([x]): x for x in surveyed}.values()]


def layout_for(data: Data) -> torch.memory_format:
    """Images are prepared as MLX takes them, so that handing them over is a plain copy."""
    return torch.channels_last if len(data.input_shape) == 3 else torch.contiguous_format


def prepare(batch: Batch, data: Data, task: Task) -> tuple[Any, Any]:
    """The inputs and the targets of a training batch."""
    return task.split(data.train.prepare(batch, layout_for(data)))


def _has_batch_norm(model: nn.Module) -> bool:
    if isinstance(model, OwnModule):
        return any(name.endswith("running_mean") for name, _ in model.named_buffers())
    return any(isinstance(layer, BatchNormBase) and layer.training for layer in model.modules())
