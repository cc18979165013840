"""A user's own `mlx.nn.Module`. A torch module holds its weights, so they are saved like any other's."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import mlx.core as mx
import torch
from mlx.nn.layers.base import Module
from mlx.utils import tree_flatten, tree_unflatten
from torch import Tensor, nn

from runner.backends.mlx.arrays import Weights, is_float, mlx_dtype, to_mlx, to_torch
from runner.backends.mlx.exporting import export, tensors_in
from runner.backends.mlx.network import Function, Network
from runner.backends.mlx.program import Program
from runner.backends.mlx.randomness import drawing_from, recomputed
from runner.common.text import did_you_mean
from runner.devices import torch_private
from runner.errors import RequestError, UnsupportedError

_STATISTICS = ("running_mean", "running_var")


class OwnModule(nn.Module):
    """It takes and returns tensors, with their channels first."""

    def __init__(self, module: Module) -> None:
        super().__init__()
        self._module = module
        trainable = _flat(module.trainable_parameters())
        for name, array in _flat(module.parameters()).items():
            *path, last = name.split(".")
            holder: nn.Module = self
            for part in path:
                if not hasattr(holder, part):
                    holder.add_module(part, nn.Module())
                holder = holder.get_submodule(part)
            tensor = to_torch(array).clone()
            if name.endswith(_STATISTICS) or not is_float(array):
                holder.register_buffer(last, tensor)
            else:
                holder.register_parameter(last, nn.Parameter(tensor, requires_grad=name in trainable))

    @property
    def mlx(self) -> Module:
        """The user's module, with this one's weights."""
        self._module.update(_nested({name: to_mlx(x) for name, x in self.state_dict().items()}))
        return self._module

    def forward(self, *inputs: Tensor) -> Tensor:
        weights = {name: to_mlx(tensor) for name, tensor in self.state_dict().items()}
        outputs, _ = self.run(weights, list(map(to_mlx, inputs)), mx.float32)
        return to_torch(outputs).to(inputs[0].device, copy=True)

    def run(self, weights: Weights, inputs: Sequence[mx.array], dtype: mx.Dtype) -> tuple[mx.array, Weights]:
        """MLX has no autocast, so the module gets its weights and inputs rounded to `dtype`."""

        def rounded(array: mx.array) -> mx.array:
            return array.astype(dtype) if array.dtype == mx.float32 else array

        given = {name: x if name.endswith(_STATISTICS) else rounded(x) for name, x in weights.items()}
        self._module.train(self.training).update(_nested(given))
        outputs = self._module(*map(rounded, inputs))
        if not isinstance(outputs, mx.array):
            raise RequestError(f"The model returned {type(outputs).__name__}. Have it return one array.")
        after = _flat(self._module.parameters())
        self._module.update(_nested(_placeholders(weights)))  # Or it would keep a step's arrays alive.
        trained = {name for name, parameter in self.named_parameters() if parameter.requires_grad}
        changed = [name for name in given if after[name] is not given[name] and name not in trained]
        return outputs, {name: after[name].astype(weights[name].dtype) for name in changed}


class OwnNetwork(Network):
    """Only the loss is translated."""

    model: OwnModule

    def recompute(self, patterns: Sequence[str] | None) -> list[str]:
        layers = {name: layer for name, layer in self.model.mlx.named_modules() if name}
        names = sorted(_matching(layers, patterns) if patterns else _listed_blocks(layers))
        names = [name for name in names if not any(name.startswith(f"{outer}.") for outer in names)]
        for name in names:
            _recompute(layers[name])
        return names

    def predictor(self, inputs: Any) -> tuple[Function, Any]:
        def predict(weights: Weights, arrays: Sequence[mx.array]) -> tuple[list[Any], Weights]:
            return [self.model.run(weights, arrays, mlx_dtype(self.dtype))[0]], {}

        return predict, torch_private.tree_flatten(0)[1]

    def rehearse(self, inputs: Any, targets: Any) -> set[str]:
        state = _random_state()
        with drawing_from(mx.random.key(0)):
            self.task.loss(self.model(*tensors_in(inputs)), targets)  # The task checks the outputs.
        if _random_state() != state:
            raise UnsupportedError(
                "The model draws random numbers through a name that it imported, so each step would get the "
                "same ones. Write them as mx.random.normal(...), and so on."
            )
        return {name for name, _ in self.model.named_parameters()}

    def _translate_objective(self, inputs: Any, targets: Any) -> Function:
        count, losses = len(tensors_in(inputs)), list[Program]()

        def objective(weights: Weights, arrays: Sequence[mx.array]) -> tuple[list[Any], Weights]:
            outputs, changed = self.model.run(weights, arrays[:count], mlx_dtype(self.dtype))
            if not losses:  # The shape of the outputs is known only now.
                shape = outputs.shape if outputs.ndim != 4 else mx.moveaxis(outputs, -1, 1).shape
                nothing = nn.Module()
                losses.append(
                    Program(export(nothing, self.task.loss, [torch.zeros(shape), targets]), nothing)
                )
            return losses[0]({}, [outputs.astype(mx.float32), *arrays[count:]])[0], changed

        return objective


def _random_state() -> object:
    state: Any = mx.random.state
    return state[0].tolist()


def _flat(tree: Any) -> Weights:
    return dict(tree_flatten(tree))


def _nested(weights: Weights) -> Any:
    return tree_unflatten(list(weights.items())) or {}


def _placeholders(weights: Weights) -> Weights:
    """They take no memory, since nothing evaluates them."""
    return {name: mx.zeros(array.shape, array.dtype) for name, array in weights.items()}


def _listed_blocks(layers: dict[str, Module]) -> Iterator[str]:
    """The members of lists that have layers of their own, unless those are such blocks too."""
    found = [name for name, x in layers.items() if name.rpartition(".")[2].isdigit() and len(x.modules()) > 1]
    return (name for name in found if not any(inner.startswith(f"{name}.") for inner in found))


def _matching(layers: dict[str, Module], patterns: Sequence[str]) -> Iterator[str]:
    for pattern in patterns:
        found = [
            name for name, x in layers.items() if fnmatchcase(name, pattern) or type(x).__name__ == pattern
        ]
        if not found:
            raise RequestError(
                f"offload.blocks: the model has no module '{pattern}'.{did_you_mean(pattern, layers)} "
                "Give names, patterns with *, or class names."
            )
        yield from found


def _recompute(block: Module) -> None:
    plain: Any = type(block)

    def call(self: Module, *args: Any, **kwargs: Any) -> Any:
        def with_weights(weights: Weights, args: Any, kwargs: Any) -> Any:
            return plain.__call__(self.update(_nested(weights)), *args, **kwargs)

        weights = _flat(self.trainable_parameters())
        return (
            recomputed(with_weights, weights, args, kwargs)
            if self.training
            else with_weights({}, args, kwargs)
        )

    # Python looks for __call__ in the class, and other layers of that class are to stay as they are.
    object.__setattr__(block, "__class__", type(plain.__name__, (plain,), {"__call__": call}))
