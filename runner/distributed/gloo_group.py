"""A group of several processes. Gradients travel by the device's own library, and all else by gloo."""

import io
import os
import socket
from datetime import timedelta
from typing import Any

import psutil
import torch
from torch import Tensor, distributed

from runner.common.machine import reading
from runner.common.text import first_line
from runner.devices import why_missing
from runner.distributed.process_group import ProcessGroup, T
from runner.errors import UnsupportedError
from runner.records.result import Status
from runner.spec.launch import LaunchSpec

_LIBRARIES = {"cuda": "nccl", "cpu": "gloo"}
_ANY_GPU = ("auto", "gpu", "cuda")
_NO_TIMEOUT = timedelta(days=365)
_SIGNS_OF_A_LOST_PEER = ("gloo/transport", "ncclRemoteError", "remote process exited")


class GlooGroup(ProcessGroup):
    def __init__(self, spec: LaunchSpec, store: distributed.Store, rank: int) -> None:
        self.rank, self.size = rank, spec.processes
        # Longer than the supervisor waits, so that it is the supervisor who reports a stall.
        self._timeout = timedelta(seconds=spec.stall_timeout + 60) if spec.stall_timeout else _NO_TIMEOUT
        # gloo would listen on the host name's address, which is often one that other machines cannot reach.
        is_one_machine = os.environ.get("LOCAL_WORLD_SIZE", str(self.size)) == str(self.size)
        if not is_one_machine and (interface := interface_towards(os.environ["MASTER_ADDR"])):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        distributed.init_process_group(
            "gloo", store=store, rank=rank, world_size=self.size, timeout=self._timeout
        )

    def own_device(self, asked: str) -> str:
        return f"cuda:{os.environ['LOCAL_RANK']}" if asked in _ANY_GPU and not why_missing("cuda") else asked

    def gradient_group(self, device_kind: str) -> Any:
        if device_kind not in _LIBRARIES:
            raise UnsupportedError(f"Processes cannot share a trial on {device_kind}. Use processes=1.")
        return distributed.new_group(backend=_LIBRARIES[device_kind], timeout=self._timeout)

    def all_reduce(self, own: Tensor) -> Tensor:
        total = own.to("cpu", copy=True)
        distributed.all_reduce(total)
        return total

    def all_gather(self, own: T) -> list[T]:
        # A plain pickle would bring a tensor back on the GPU that it came from.
        torch.save(own, packed := io.BytesIO())
        gathered: list[Any] = [None] * self.size
        distributed.all_gather_object(gathered, packed.getvalue())
        # These are the trial's own processes, and the state of a user's hook may be any object.
        return [torch.load(io.BytesIO(one), map_location="cpu", weights_only=False) for one in gathered]

    def broadcast(self, own: T) -> T:
        distributed.broadcast_object_list(box := [own], src=0)
        return box[0]

    def barrier(self) -> None:
        distributed.all_reduce(torch.zeros(1))

    def diagnose(self, error: BaseException) -> tuple[Status, str] | None:
        is_peer_lost = any(sign in str(error) for sign in _SIGNS_OF_A_LOST_PEER)
        if isinstance(error, distributed.DistBackendError) and not is_peer_lost:
            # NCCL raises this for faults of this machine too, which running again will not cure.
            if "out of memory" in str(error):
                return "oom", "Out of memory on the GPU, where NCCL needs buffers of its own."
            advice = "Give /dev/shm more room" if "shm" in str(error) else "NCCL_DEBUG=INFO shows why"
            return "error", f"NCCL failed: {first_line(error).rstrip('.')}. {advice}."
        if is_peer_lost or isinstance(error, distributed.DistError):
            return "killed", "Lost contact with another of the trial's processes. trial.log says how."
        return None


@reading
def interface_towards(host: str) -> str | None:
    """The network interface by which this machine reaches `host`. None if that is the loopback."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # For UDP this only picks a route. Nothing is sent.
        own = probe.getsockname()[0]
    holders = (name for name, found in psutil.net_if_addrs().items() if own in [a.address for a in found])
    return None if own.startswith("127.") else next(holders, None)
