"""The interface between the training loop and a framework."""

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, SupportsFloat

import torch

from runner.data.loaded import Data
from runner.data.loaders.loaders import Loader
from runner.data.loaders.sampler import Sizes
from runner.devices import Device
from runner.devices.base import Batch
from runner.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from runner.errors import UnsupportedError
from runner.optim.schedules import Schedule
from runner.records.diagnostics import Diagnostics
from runner.records.metrics_log import MetricsLog
from runner.records.outputs import TrialFolder
from runner.records.result import Result
from runner.spec import Spec
from runner.tasks import Score, Task
from runner.tasks.building import TaskChoice
from runner.tasks.scoring import Scoring

State = dict[str, Any]
# Tells the supervisor that long work has not hung.
Heartbeat = Callable[[], None]


class Backend(ABC):
    """A subclass loads the data and builds the task, the model and the schedule in its `__init__`."""

    framework: ClassVar[str]

    data: Data
    task_choice: TaskChoice
    task: Task
    scoring: Scoring
    schedule: Schedule
    total_steps: int
    # The live objects, for hooks.
    model: Any = None
    optimizer: Any = None

    def __init__(
        self,
        spec: Spec,
        device: Device,
        process_group: ProcessGroup = SINGLE_PROCESS,
        heartbeat: Heartbeat = lambda: None,
    ) -> None:
        self.device, self.process_group, self.heartbeat = device, process_group, heartbeat

    # Training. Nothing here waits for the device, except `read_losses` and `synchronize`.

    @abstractmethod
    def is_warm(self, sizes: Sizes) -> bool:
        """Whether a step on micro-batches of these sizes would pay no one-off cost."""

    @abstractmethod
    def train(self, sizes: Sizes, batches: Iterator[Batch], lr: float) -> None:
        """Take one optimizer step on the next micro-batches."""

    def highest_rate(self, lr: float) -> float:
        """The highest rate that any weights get when the schedule's is `lr`."""
        return lr

    def measure_gradient_norm(self, is_wanted: bool) -> None:  # noqa: B027
        """Say whether the steps from now on are to measure it."""

    def gradient_norm(self) -> SupportsFloat | None:
        """The last step's, before clipping, if it was measured. Read it once the clock has stopped."""
        return None

    def call_after_backward(self, hook: Callable[[], None] | None) -> None:
        """Have each step call it once the gradients are whole, before they are clipped."""
        if hook:
            raise UnsupportedError(f"framework={self.framework} cannot call a hook's after_backward.")

    @abstractmethod
    def mark_loss(self) -> None:
        """Set aside the loss, summed over samples, of the steps since the last mark."""

    @abstractmethod
    def read_losses(self) -> list[float]:
        """The sums that were set aside since the last call."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until all steps are done."""

    @abstractmethod
    def evaluate(self, loader: Loader) -> Score: ...

    def diagnose(self) -> Diagnostics | None:
        """A closer look at the last validation."""
        return None

    def score_untrained(self, spec: Spec, last: Score) -> None:  # noqa: B027
        """Give a task without a baseline the untrained model's loss. Called once all is measured."""

    def after_first_step(self, metrics_log: MetricsLog) -> None:  # noqa: B027
        """Warn of anything that the first step has shown, while stopping is still cheap."""

    # Measuring

    @abstractmethod
    def report(self, result: Result) -> None:
        """Fill in what only the backend knows: most of `applied`, and the memory figures."""

    def memory(self) -> dict[str, float | None]:
        """Figures in bytes for the curve of memory over time."""
        return {}

    def check_memory_limit(self) -> None:  # noqa: B027
        """Raise if `memory_limit` was passed unnoticed."""

    def flops_per_sample(self) -> float | None:
        """Called once the weights are saved, so it may change them."""
        return None

    def ceiling_flops_per_second(self) -> float | None:
        return None

    # Saving

    @abstractmethod
    def state_dict(self) -> State:
        """What all processes share, such as the weights. It holds only tensors and plain values."""

    @abstractmethod
    def load_state_dict(self, state: State) -> bool:
        """Returns False, and changes nothing, if the state is that of another model."""

    @abstractmethod
    def stateful_parts(self) -> dict[str, Any]:
        """Objects whose state each process saves for itself, if they have a `state_dict`."""

    @abstractmethod
    def weight_files(self, folder: TrialFolder, best: bool = False) -> list[Path]:
        """What `save_weights` writes."""

    @abstractmethod
    def save_weights(self, folder: TrialFolder, best: bool = False) -> None:
        """Write the weights that `evaluate` would score, as the last or as the best."""

    @abstractmethod
    def stash_weights(self, file: Path) -> None:
        """Write those weights as quickly as possible, in any format."""

    @abstractmethod
    def unstash_weights(self, file: Path) -> bool:
        """Every process takes the leader's stash. Returns False if it cannot be loaded."""

    def close(self) -> None:  # noqa: B027
        """Called however the trial ends."""


def backend_class(framework: str) -> type[Backend]:
    importlib.import_module(f"runner.backends.{framework}.backend")
    return next(kind for kind in Backend.__subclasses__() if kind.framework == framework)


def chosen_threads(threads: int | None, parallel: int) -> int | None:
    """None leaves it to the framework. Trials that run side by side share out the cores."""
    if threads is None and parallel > 1 and "OMP_NUM_THREADS" not in os.environ:
        return max(1, torch.get_num_threads() // parallel)
    return threads
