"""Shows a visitor every tensor that passes between the layers of a step, and lets it replace them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils.weak import WeakIdKeyDictionary

from runner.backends.torch.step import Step
from runner.devices.torch_private import tensor_version
from runner.records.checkup import Stage
from runner.tools.profiler.boundaries import INPUT, LOSS, MODEL, Boundary, new_nodes, watching
from runner.tools.profiler.stepping import around_phases


@dataclass(frozen=True)
class Point:
    """A place in the step that is the same on every device."""

    stage: Stage
    place: Hashable
    # For messages: the layer that computed the tensor, and a description of the tensor.
    layer: str = field(compare=False)
    what: str = field(compare=False)


# A visitor returns the values to continue with, or None to leave the tensor as it is.
Visitor = Callable[[Point, Tensor], Tensor | None]


def point_of_weight(stage: Stage, name: str, what: str) -> Point:
    layer, _, own_name = name.rpartition(".")
    return Point(stage, name, layer or MODEL, f"the {what} of its {own_name}")


@contextmanager
def visiting_tensors(step: Step, visit: Visitor) -> Iterator[None]:
    """Wraps one step. It adds nothing to autograd's graph, so the device runs the same kernels as usual."""
    hooks = _Hooks(step.model, visit)
    with watching(step.model, hooks.on_boundary), around_phases(step, hooks.phase):
        yield


class _Hooks:
    def __init__(self, model: nn.Module, visit: Visitor) -> None:
        self._model, self._visit = model, visit
        self._phase = ""
        self._calls: Counter[tuple[str, bool]] = Counter()
        self._versions = WeakIdKeyDictionary()
        self._owners: dict[Node, str] = {}
        self._consumers: dict[Node | None, list[Node]] = defaultdict(list)
        self._hooked: dict[Hashable, Node] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._phase = name
        if name == "optimizer":
            self._visit_weight_gradients()
        try:
            yield
        except RuntimeError:
            self._calls.clear()  # The engine may begin the step again, without a speed-up.
            raise
        if name == "backward":
            for graph in (self._owners, self._consumers, self._hooked):
                graph.clear()

    def on_boundary(self, boundary: Boundary) -> None:
        if self._phase != "forward":
            return
        for node in new_nodes(boundary.tensors, self._owners):
            self._owners[node] = boundary.ran
            for earlier, _ in node.next_functions:
                self._consumers[earlier].append(node)
        side = boundary.layer, boundary.leaving
        self._calls[side] += 1
        for position, tensor in enumerate(boundary.tensors):
            if self._is_new_or_changed(tensor):
                place = (*side, self._calls[side], position)
                self._visit_in_place(Point("forward", place, boundary.ran, _describe(boundary)), tensor)
                if boundary.leaving and tensor.grad_fn:
                    self._hooked[place] = tensor.grad_fn
                    tensor.register_hook(partial(self._visit_gradient, place))

    def _is_new_or_changed(self, tensor: Tensor) -> bool:
        if (
            not tensor.is_floating_point()
            or isinstance(tensor, nn.Parameter)
            or tensor.layout != torch.strided
        ):
            return False
        seen, self._versions[tensor] = self._versions.get(tensor), tensor_version(tensor)
        return bool(seen != tensor_version(tensor))

    def _visit_in_place(self, point: Point, tensor: Tensor) -> None:
        replacement = self._visit(point, tensor.detach().to_dense())
        # A sparse or an expanded tensor cannot be written to.
        if replacement is not None and tensor.layout == torch.strided and 0 not in tensor.stride():
            # Autograd does not notice this write, so a layer that saved the tensor gets the new values too.
            tensor.data.copy_(replacement)

    def _visit_gradient(self, place: Hashable, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        point = Point("backward", place, self._suspects(place), "the gradient that it passes back")
        replacement = self._visit(point, gradient)
        return None if replacement is None else torch.empty_like(gradient).copy_(replacement)

    def _suspects(self, place: Hashable) -> str:
        """The layers whose backward pass runs between this gradient and those that were checked before it."""
        hooked = set(self._hooked.values())
        found: dict[Node, str] = {}
        waiting = list(self._consumers[self._hooked[place]])
        while waiting:
            node = waiting.pop()
            if node not in found:
                found[node] = self._owners[node]
                waiting += [] if node in hooked else self._consumers[node]
        innermost_first = sorted(
            set(found.values()), key=lambda name: (name == MODEL, -name.count("."), name)
        )
        return " or ".join(innermost_first) or LOSS

    def _visit_weight_gradients(self) -> None:
        for name, parameter in reversed(list(self._model.named_parameters())):
            if parameter.grad is not None:
                self._visit_in_place(point_of_weight("backward", name, "gradient"), parameter.grad)


def _describe(boundary: Boundary) -> str:
    if boundary.ran == INPUT:
        return "the batch"
    return "its output" if boundary.leaving else f"what it hands to {boundary.layer}"
