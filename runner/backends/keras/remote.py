"""The parts that the loop works with, each standing for its counterpart in the worker.

Steps are queued as they are on a GPU. Synchronising sends them, and waits until they are done.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from runner.backends.keras.link import Link, WorkerError
from runner.backends.keras.transfer import RowLoader
from runner.backends.torch.engine import Engine
from runner.backends.torch.evaluation import Score, Scorer
from runner.backends.torch.step import Step
from runner.devices.base import MicroBatches
from runner.devices.cpu import Cpu
from runner.errors import UnsupportedError
from runner.records.result import Status
from runner.spec import Spec
from runner.trial.curve import LossCurve, Point

_BATCHES_PER_SIGN_OF_LIFE = 100


class RemoteDevice(Cpu):
    link: Link

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec, 0)
        defers = spec.speedups.deferred_loss
        self.defers_loss = spec.engine == "fast" if defers is None else defers
        self.queue: list[tuple[float, MicroBatches]] = []
        self.losses: list[float] = []

    def synchronize(self) -> None:
        if queue := self.queue:
            self.queue = []
            rows = torch.cat([rows for _, group in queue for (rows,) in group]).numpy()
            steps = [(lr, [len(rows) for (rows,) in group]) for lr, group in queue]
            self.losses += self.link.ask("train", rows=rows, steps=steps, reads_each=not self.defers_loss)

    def memory_now(self) -> dict[str, float]:
        return {"rss_bytes": self.link.rss()}

    def diagnose(self, error: BaseException) -> tuple[Status, str] | None:
        return (error.status, str(error)) if isinstance(error, WorkerError) else None


class RemoteModel(nn.Module):
    """Its state is the worker's, so a trial is saved and resumed as any other."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link
        # Gives torch's optimizer something to hold, so that any scheduler can set its rate.
        self.placeholder = nn.Parameter(torch.zeros(1, 1))

    def get_extra_state(self) -> list[Tensor]:
        return [torch.frombuffer(bytearray(self._link.ask("state")), dtype=torch.uint8)]

    def set_extra_state(self, state: list[Tensor]) -> None:
        self._link.ask("restore", state=state[0].numpy().tobytes())


class RemoteStep(Step):
    device: RemoteDevice
    _first_options: list[Any] | None = None

    def __call__(self, group: MicroBatches) -> None:
        options = self.optimizer.param_groups[0]
        others = [options.get(key) for key in ("momentum", "betas", "weight_decay")]
        self._first_options = self._first_options or others
        if others != self._first_options:
            raise UnsupportedError(
                "The scheduler changes more than the rate, which Keras trials cannot follow."
            )
        self.device.queue.append((float(options["lr"]), group))


class RemoteEngine(Engine):
    step: RemoteStep
    classes: int

    def evaluate(self, scorer: Scorer, alive: Callable[[], None]) -> Score:
        loader, classes = scorer.loader, self.classes
        assert isinstance(loader, RowLoader)
        total, batch = loader.sampler.samples, loader.sampler.batch
        loss_sum, counts = 0.0, torch.zeros(classes**2, dtype=torch.int64)
        for start in range(0, total, length := batch * _BATCHES_PER_SIGN_OF_LIFE):
            found = self.step.device.link.ask(
                "score", part=loader.part, start=start, stop=start + length, batch=batch
            )
            cells = torch.from_numpy(found["labels"]).long() * classes + torch.from_numpy(found["answers"])
            counts += cells.bincount(minlength=classes**2)
            loss_sum += found["loss_sum"]
            alive()
        confusion = counts.view(classes, classes)
        return Score(loss_sum / total, int(confusion.trace()) / total, total, confusion)


class RemoteCurve(LossCurve):
    """Adds up the steps' losses once they have come back."""

    def __init__(self, step: RemoteStep, total_steps: int, every: int | None) -> None:
        super().__init__(step.loss_sum, total_steps, every)
        self._device = step.device
        self._waiting: list[tuple[int, float, int, bool]] = []

    def add(self, step: int, lr: float, samples: int, ends_stretch: bool) -> None:
        self._waiting.append((step, lr, samples, ends_stretch))

    def read(self) -> list[Point]:
        for (step, lr, samples, ends_stretch), loss in zip(self._waiting, self._device.losses, strict=True):
            self._loss_sum += loss * samples
            super().add(step, lr, samples, ends_stretch)
        self._waiting, self._device.losses = [], []
        return super().read()
