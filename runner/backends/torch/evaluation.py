"""Scoring the model a batch at a time. Only `metrics` read anything back from the device before the end."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor, nn

from runner.data.loaders.loaders import Loader
from runner.devices.base import Device, MicroBatches
from runner.distributed.process_group import ProcessGroup
from runner.errors import RequestError
from runner.tasks.base import Observed, Score, Task
from runner.tasks.scoring import Scoring


class Evaluated(Protocol):
    """What is scored. A training step is one."""

    model: nn.Module
    task: Task
    device: Device
    layout: torch.memory_format


class Evaluator:
    def __init__(
        self, step: Evaluated, loader: Loader, process_group: ProcessGroup, scoring: Scoring
    ) -> None:
        self.loader = loader
        self.is_capturable = not scoring.has_metrics
        self.output_dtype: torch.dtype | None = None
        # The rows of the last evaluation, on the CPU and in the order of the data.
        self.observed: Observed = {}
        self._step, self._process_group, self._scoring = step, process_group, scoring
        self._loss_sum = torch.zeros((), dtype=loader.float_type, device=step.device.torch)
        self._weight_sum = torch.zeros_like(self._loss_sum)
        self._observed: Observed = {}
        # A tensor, so that it also advances when a CUDA graph replays `__call__`.
        self._rows_done = torch.zeros((), dtype=torch.int64, device=step.device.torch)

    @torch.no_grad()
    def __call__(self, micro_batches: MicroBatches) -> None:
        step, task = self._step, self._step.task
        for batch in micro_batches:
            samples = len(batch[0])
            inputs, targets = task.split(self.loader.prepare(step.device.receive_batch(batch), step.layout))
            with step.device.autocast():
                outputs = task.run_model(step.model, inputs)
            if task.is_weighted:
                weight = torch.as_tensor(task.loss_denominator(targets), device=step.device.torch)
                self._loss_sum.add_(task.loss(outputs, targets).where(weight > 0, 0) * weight)
                self._weight_sum.add_(weight)
            else:
                self._loss_sum.add_(
                    task.loss(outputs, targets), alpha=samples * (task.tokens_per_sample or 1)
                )
            self.output_dtype = getattr(outputs, "dtype", None)
            self._keep(task.observe_batch(outputs, targets, samples), samples)
            self._scoring.update(outputs, targets)

    def reset(self) -> None:
        for total in (self._loss_sum, self._weight_sum, self._rows_done):
            total.zero_()
        self._scoring.reset()

    def score(self) -> Score:
        """The score of all processes' batches since `reset`."""
        self._scoring.finish_batches()
        task, group, done = self._step.task, self._process_group, int(self._rows_done)
        loss_sum, weight_sum = (group.all_reduce(own).item() for own in (self._loss_sum, self._weight_sum))
        parts = group.all_gather({name: rows[:done].cpu() for name, rows in self._observed.items()})
        sampler = self.loader.sampler
        rank_of_row = torch.arange(sampler.samples) // sampler.batch % len(parts)
        order = rank_of_row.argsort(stable=True).argsort()
        self.observed = {name: torch.cat([part[name] for part in parts if part])[order] for name in parts[0]}
        loss = loss_sum / (weight_sum or sampler.samples * (task.tokens_per_sample or 1))
        return self._scoring.complete(task.summarize(loss, sampler.samples, self.observed))

    def _keep(self, observed: Observed, samples: int) -> None:
        places = torch.arange(samples, device=self._rows_done.device).add_(self._rows_done)
        for name, rows in observed.items():
            if not isinstance(rows, Tensor) or rows.shape[:1] != (samples,):
                raise self._misshapen(name)
            if name not in self._observed:
                # Scores are never computed in half precision.
                dtype = self._loss_sum.dtype if rows.is_floating_point() else rows.dtype
                self._observed[name] = rows.new_empty(
                    self.loader.sampler.samples, *rows.shape[1:], dtype=dtype
                )
            kept = self._observed[name]
            if kept.shape[1:] != rows.shape[1:]:
                raise self._misshapen(name)
            kept[places] = rows.to(kept.dtype)
        self._rows_done.add_(samples)

    def _misshapen(self, name: str) -> RequestError:
        return RequestError(
            f"{type(self._step.task).__name__}.observe must give '{name}' as a tensor with one row per "
            "sample, and rows of one shape. Reduce or pad each sample's values."
        )


@contextmanager
def eval_mode(*modules: nn.Module) -> Iterator[None]:
    """Layers that were in eval mode before stay in it afterwards."""
    together = nn.ModuleList(modules)
    frozen = [module for module in together.modules() if not module.training]
    together.eval()
    try:
        yield
    finally:
        together.train()
        for module in frozen:
            module.training = False
