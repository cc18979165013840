"""The processes that train one trial. This is the team of one; distributed/ has the team of several."""

from collections.abc import Iterator
from itertools import islice
from typing import TypeVar

from torch import Tensor, nn

from runner.backends.torch.step import Step
from runner.data.loaders.loaders import Batch
from runner.data.loaders.sampler import Sizes
from runner.devices import Device
from runner.devices.base import MicroBatches
from runner.devices.speedups import SpeedupFlags
from runner.records.result import Status
from runner.spec import Spec
from runner.trial.stopwatch import Stopwatch

T = TypeVar("T")


class ProcessGroup:
    """Every process must make the same calls in the same order."""

    rank, size = 0, 1

    @property
    def leads(self) -> bool:
        """Whether this is the process that writes the trial's files."""
        return self.rank == 0

    def place(self, spec: Spec) -> Spec:
        """With the device that is this process's own."""
        return spec

    def share_step(self, step: Step, flags: SpeedupFlags) -> Step:
        return step

    def stopwatch(self, device: Device) -> Stopwatch:
        return Stopwatch(device.synchronize, device.joules)

    def take(self, batches: Iterator[Batch], sizes: Sizes) -> MicroBatches:
        """This process's part of a step with these passes."""
        return list(islice(batches, len(sizes)))

    def add_up(self, own: Tensor) -> Tensor:
        return own

    def gather(self, own: T) -> list[T]:
        return [own]

    def of_leader(self, own: T) -> T:
        return own

    def wait(self) -> None:
        """Until all have got here."""

    def share_buffers(self, model: nn.Module) -> None:
        """Give everyone the leader's, such as BatchNorm's statistics."""

    def diagnose(self, error: BaseException) -> tuple[Status, str] | None:
        """The status and reason for a failure that lies with another process."""
        return None


SINGLE_PROCESS = ProcessGroup()
