"""`ema`: an exponential moving average of the weights, which is what is evaluated and saved."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from runner.optim.optimizers import held_parameters

# Other buffers, such as masks and recurrent states, have no meaningful average.
_STATISTICS = ("running_mean", "running_var")


class AveragedWeights:
    """Like torch's AveragedModel, without its read-back in each step or its copy of frozen layers."""

    def __init__(
        self, decay: float, model: nn.Module, task: nn.Module, optimizer: torch.optim.Optimizer
    ) -> None:
        self._modules, self._optimizer = nn.ModuleDict({"model": model, "task": task}), optimizer
        self._average = get_ema_multi_avg_fn(decay)
        self._names: list[str] = []
        self._live: list[Tensor] = []
        self._averages: list[Tensor] = []
        self._groups = 0

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Wraps an optimizer step. It lies outside any CUDA graph, and adds one fused operation."""
        if self._groups and self._groups != len(self._optimizer.param_groups):
            self._start_averages()  # Until a hook thaws a layer, its average is its value.
        yield
        if self._groups:
            self._average(self._averages, self._live, None)
        else:
            self._start_averages()

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state_dict(self) -> dict[str, Tensor]:
        return dict(zip(self._names, self._averages, strict=True))

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._start_averages()
        for name, average in zip(self._names, self._averages, strict=True):
            average.copy_(state.get(name, average))

    def _start_averages(self) -> None:
        held, known = set(held_parameters(self._optimizer)), set(self._names)
        tensors: dict[str, Tensor] = {name: p for name, p in self._modules.named_parameters() if p in held}
        tensors |= {name: b for name, b in self._modules.named_buffers() if name.endswith(_STATISTICS)}
        for name, tensor in tensors.items():
            if name not in known:
                self._names.append(name)
                self._live.append(tensor)
                self._averages.append(tensor.detach().clone())
        self._groups = len(self._optimizer.param_groups)

    @torch.no_grad()
    def _swap(self) -> None:
        """In place, since CUDA graphs hold the addresses. One tensor at a time needs little memory."""
        for live, average in zip(self._live, self._averages, strict=True):
            before = live.clone()
            live.copy_(average)
            average.copy_(before)
