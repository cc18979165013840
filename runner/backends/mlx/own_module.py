"""A user's own `mlx.nn.Module`. A torch module holds its weights, so they are saved like any other's."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import mlx.core as mx
import torch
from mlx.nn.layers.base import Module
from mlx.utils import tree_flatten, tree_map_with_path
from torch import Tensor, nn

from runner.backends.mlx.arrays import STATISTICS, Weights, is_float, mlx_dtype, to_mlx, to_torch
from runner.backends.mlx.exporting import export, tensors_in
from runner.backends.mlx.network import DRAWS_ON_HOST, Function, Network, host_generators
from runner.backends.mlx.program import Program
from runner.backends.mlx.randomness import drawing_from, recomputed
from runner.common.text import did_you_mean
from runner.devices import torch_private
from runner.errors import RequestError, UnsupportedError


class OwnModule(nn.Module):
    """It takes and returns tensors, with their channels first."""

    def __init__(self, module: Module) -> None:
        super().__init__()
        self._module = module
        self._kept_in_eval = list(_meant_for_eval(module, is_parent_training=False))
        weights, trainable = _flat(module.parameters()), _flat(module.trainable_parameters())
        placeholders = _placeholders(weights)
        # A layer that is used in two places has two names, and holds what the last is given.
        for name, held in _flat(_with(module, placeholders).parameters()).items():
            if held is placeholders[name]:
                is_state = name.endswith(STATISTICS) or not is_float(held)
                tensor = to_torch(weights[name]).clone()
                _hold(self, name, tensor if is_state else nn.Parameter(tensor, name in trainable))

    @property
    def mlx(self) -> Module:
        """The user's module, with this one's weights."""
        return _with(self._module, _weights_of(self))

    def forward(self, *inputs: Tensor) -> Tensor:
        outputs, _ = self.run(_weights_of(self), list(map(to_mlx, inputs)), mx.float32)
        return to_torch(outputs).to(inputs[0].device, copy=True)

    def run(self, weights: Weights, inputs: Sequence[mx.array], dtype: mx.Dtype) -> tuple[mx.array, Weights]:
        """The outputs, and the arrays that the module has replaced.

        MLX has no autocast, so the module gets its weights and inputs rounded to `dtype`.
        """

        def rounded(array: mx.array) -> mx.array:
            return array.astype(dtype) if array.dtype == mx.float32 else array

        given = {name: x if name.endswith(STATISTICS) else rounded(x) for name, x in weights.items()}
        _with(self._module, given).train(self.training)
        for layer in self._kept_in_eval:
            layer.eval()
        outputs = self._module(*map(rounded, inputs))
        if not isinstance(outputs, mx.array):
            raise RequestError(f"The model returned {type(outputs).__name__}. Have it return one array.")
        after = _flat(self._module.parameters())
        _with(self._module, _placeholders(weights))  # Or it would keep a step's arrays alive.
        changed = [name for name in given if after[name] is not given[name]]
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
            outputs, changed = self._run(weights, arrays)
            return [outputs], changed

        return predict, torch_private.tree_flatten(0)[1]

    def rehearse(self, inputs: Any, targets: Any) -> set[str]:
        model, arrays = self.model, list(map(to_mlx, tensors_in(inputs)))

        def run() -> tuple[mx.array, Weights]:
            with drawing_from(mx.random.key(0)):
                return model.run(_weights_of(model), arrays, mx.float32)

        state, generators = _random_state(), host_generators()
        (outputs, changed), (again, _) = run(), run()
        if _random_state() != state:
            raise UnsupportedError(
                "The model draws random numbers through a name that it imported, so each step would get the "
                "same ones. Write them as mx.random.normal(...), and so on."
            )
        if host_generators() != generators:
            raise UnsupportedError(
                f"The model {DRAWS_ON_HOST}, which mx.compile would freeze. Use mx.random."
            )
        if not mx.allclose(outputs, again, equal_nan=True):
            raise UnsupportedError(
                "The model keeps state that mx.compile would freeze and the checkpoint would lack. "
                "Keep it in an mx.array, in an attribute whose name begins with no underscore."
            )
        self.task.loss(to_torch(outputs), targets)  # The task checks the outputs.
        for name in changed:  # What the module replaces as it runs is state, as BatchNorm's statistics are.
            _hold(model, name, model.state_dict()[name])
        return {name for name, _ in model.named_parameters()}

    def _run(self, weights: Weights, arrays: Sequence[mx.array]) -> tuple[mx.array, Weights]:
        try:
            outputs, changed = self.model.run(weights, arrays, mlx_dtype(self.dtype))
        except ValueError as error:
            if "during function transformations" not in str(error):
                raise
            raise UnsupportedError(
                "The model reads an array's values as it runs, which mx.compile forbids. Set compile=false."
            ) from error
        # Recomputation replaces the trained weights too, with themselves.
        return outputs, {name: changed[name] for name, _ in self.model.named_buffers() if name in changed}

    def _translate_objective(self, inputs: Any, targets: Any) -> Function:
        count, losses = len(tensors_in(inputs)), list[Program]()

        def objective(weights: Weights, arrays: Sequence[mx.array]) -> tuple[list[Any], Weights]:
            outputs, changed = self._run(weights, arrays[:count])
            if not losses:  # The shape of the outputs is known only now.
                shape = outputs.shape if outputs.ndim != 4 else mx.moveaxis(outputs, -1, 1).shape
                nothing = nn.Module()
                losses.append(
                    Program(export(nothing, self.task.loss, [torch.zeros(shape), targets]), nothing)
                )
            return losses[0]({}, [outputs.astype(mx.float32), *arrays[count:]])[0], changed

        return objective


def _hold(holder: nn.Module, name: str, tensor: Tensor) -> None:
    """As a parameter if it is one, and otherwise as a buffer."""
    first, _, rest = name.partition(".")
    if hasattr(type(holder), first):
        raise RequestError(f"The model has an attribute '{first}', as torch's modules do. Rename it.")
    if rest:
        if not hasattr(holder, first):
            holder.add_module(first, nn.Module())
        _hold(holder.get_submodule(first), rest, tensor)
    elif isinstance(tensor, nn.Parameter):
        holder.register_parameter(first, tensor)
    else:
        torch_private.parameter_table(holder).pop(first, None)
        holder.register_buffer(first, tensor)


def _weights_of(holder: nn.Module) -> Weights:
    return {name: to_mlx(tensor) for name, tensor in holder.state_dict().items()}


def _meant_for_eval(layer: Module, is_parent_training: bool) -> Iterator[Module]:
    """As in a torch model: the frozen parts and the single layers that the factory has put in eval mode."""
    parts: list[Module] = list(dict(tree_flatten(layer.children(), is_leaf=Module.is_module)).values())
    is_trained = bool(_flat(layer.trainable_parameters()))
    is_frozen = bool(_flat(layer.parameters())) and not is_trained
    if not layer.training and (is_frozen or (is_parent_training and not (is_trained and parts))):
        yield layer
    else:
        for part in parts:
            yield from _meant_for_eval(part, layer.training)


def _random_state() -> object:
    state: Any = mx.random.state
    return state[0].tolist()


def _flat(tree: Any) -> Weights:
    return dict(tree_flatten(tree))


def _with(module: Module, weights: Weights) -> Module:
    """The same module, once it holds these."""
    updated: Module = module.update(tree_map_with_path(weights.get, module.parameters()))
    return updated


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
            return plain.__call__(_with(self, weights), *args, **kwargs)

        weights = _flat(self.trainable_parameters())
        return (
            recomputed(with_weights, weights, args, kwargs)
            if self.training
            else with_weights({}, args, kwargs)
        )

    # Python looks for __call__ in the class, and other layers of that class are to stay as they are.
    object.__setattr__(block, "__class__", type(plain.__name__, (plain,), {"__call__": call}))
