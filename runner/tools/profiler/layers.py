"""Times each layer, synchronizing the device whenever the work passes from one layer to another."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch.autograd.graph import Node

from runner.backends.torch.step import Step
from runner.devices.base import MicroBatches
from runner.records.profile import Layer
from runner.tools.profiler.boundaries import LOSS, Boundary, named_layers, new_nodes, watching
from runner.tools.profiler.stepping import Clock, around_phases


def time_layers(
    step: Step, micro_batches: MicroBatches, steps: int, clock: Clock = time.perf_counter
) -> list[Layer]:
    """Median times in the model's order. A layer's time excludes that of the layers inside it."""
    timers = [_Timer(step, clock) for _ in range(steps)]
    compiled, step.compiled = step.compiled, None  # The compiler fuses across layers.
    try:
        for timer in timers:
            with watching(step.model, timer.on_boundary), around_phases(step, timer.phase):
                step(micro_batches)
    finally:
        step.compiled = compiled

    def median(phase: str, name: str) -> float:
        return 1000 * statistics.median(timer.seconds[phase, name] for timer in timers)

    # A container that only calls its layers has nothing of its own to show.
    ran = {name for timer in timers for _, name in timer.seconds}
    computed = {name for timer in timers for phase, name in timer.seconds if phase == "backward"}
    kinds = {
        name: type(module).__name__
        for name, module in named_layers(step.model).items()
        if name in computed or (name in ran and not any(module.children()))
    }
    return [
        Layer(name=name, kind=kind, forward_ms=median("forward", name), backward_ms=median("backward", name))
        for name, kind in (kinds | {LOSS: "loss"}).items()
    ]


class _Timer:
    """Attributes the time of one step to its layers."""

    def __init__(self, step: Step, clock: Clock) -> None:
        self.seconds: dict[tuple[str, str], float] = defaultdict(float)
        self._synchronize, self._clock = step.device.synchronize, clock
        self._phase, self._running, self._since = "", LOSS, 0.0
        self._nodes: set[Node] = set()
        self._hooks = ExitStack()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._synchronize()
        self._phase, self._running, self._since = name, LOSS, self._clock()
        yield
        self._charge(self._running)
        if name == "backward":
            self._hooks.close()
            self._nodes.clear()

    def on_boundary(self, boundary: Boundary) -> None:
        if self._phase != "forward":
            return
        self._charge(boundary.ran)
        for node in new_nodes(boundary.tensors, self._nodes):
            self._nodes.add(node)
            self._hooks.enter_context(node.register_prehook(partial(self._before_backward, boundary.ran)))
        self._since = self._clock()

    def _before_backward(self, layer: str, _: object) -> None:
        if layer != self._running:
            self._charge(self._running)
            self._running = layer

    def _charge(self, layer: str) -> None:
        self._synchronize()
        now = self._clock()
        self.seconds[self._phase, layer] += now - self._since
        self._since = now
