"""What a group of processes decides before and after it trains. test_distributed.py trains with one."""

import socket
from types import SimpleNamespace

import pytest
from torch import distributed

from runner.distributed import gloo_group
from runner.distributed.gloo_group import GlooGroup
from tests.support import spec_of


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setattr(distributed, "init_process_group", lambda *_, **__: None)
    return lambda: GlooGroup(spec_of("processes=2"), None, 0)


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (
            distributed.DistBackendError("ncclUnhandledCudaError: Cuda failure 2 'out of memory'"),
            "oom",
            "NCCL",
        ),
        (
            distributed.DistBackendError("ncclSystemError\nError while creating /dev/shm/nccl-x"),
            "error",
            "/dev/shm",
        ),
        (distributed.DistBackendError("ncclRemoteError: a remote process exited"), "killed", "Lost contact"),
        (distributed.DistNetworkError("Connection reset by peer"), "killed", "Lost contact"),
        (
            RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer"),
            "killed",
            "Lost contact",
        ),
    ],
)
def test_only_a_lost_peer_is_a_failure_that_resume_repeats(group, error, status, words):
    found, reason = group().diagnose(error)
    assert (found, words in reason) == (status, True)
    assert group().diagnose(ValueError("the user's own")) is None


@pytest.mark.parametrize(
    ("route", "local", "given", "chosen"),
    [
        ("10.0.0.2", 1, None, "eth1"),
        ("10.0.0.2", 1, "ib0", "ib0"),
        ("10.0.0.2", 2, None, None),
        ("127.0.0.1", 1, None, None),
    ],
)
def test_across_machines_gloo_listens_where_the_first_node_is_reached(
    group, monkeypatch, route, local, given, chosen
):
    class Routed(socket.socket):
        def connect(self, address):
            assert address[0] == "first-node"

        def getsockname(self):
            return route, 0

    addresses = {"lo": "127.0.0.1", "eth0": "192.168.0.2", "eth1": "10.0.0.2"}
    interfaces = {name: [SimpleNamespace(address=address)] for name, address in addresses.items()}
    environment = {"MASTER_ADDR": "first-node", "LOCAL_WORLD_SIZE": str(local)}
    environment |= {"GLOO_SOCKET_IFNAME": given} if given else {}
    monkeypatch.setattr(gloo_group.socket, "socket", Routed)
    monkeypatch.setattr(gloo_group.psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(gloo_group, "os", SimpleNamespace(environ=environment))
    group()
    assert environment.get("GLOO_SOCKET_IFNAME") == chosen
