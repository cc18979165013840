"""The processes that train one trial. This is the group of one; gloo_group.py has the group of several."""

from typing import Any, TypeVar

from torch import Tensor

from runner.records.result import Status

T = TypeVar("T")


class ProcessGroup:
    """Every process must make the same calls in the same order."""

    rank, size = 0, 1

    @property
    def is_leader(self) -> bool:
        """Whether this is the process that writes the trial's files."""
        return self.rank == 0

    def own_device(self, asked: str) -> str:
        return asked

    def gradient_group(self, device_kind: str) -> Any:
        """The torch process group over which the devices exchange gradients."""
        raise NotImplementedError

    def all_reduce(self, own: Tensor) -> Tensor:
        """The sum over all processes."""
        return own

    def all_gather(self, own: T) -> list[T]:
        return [own]

    def broadcast(self, own: T) -> T:
        """The leader's value."""
        return own

    def barrier(self) -> None:
        """Wait until every process has got here."""

    def diagnose(self, error: BaseException) -> tuple[Status, str] | None:
        """The status and reason for a failure of the connection between the processes."""
        return None


SINGLE_PROCESS = ProcessGroup()
