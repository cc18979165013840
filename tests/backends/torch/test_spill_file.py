"""The file that holds activations: its pace, the page cache, its failures and what it leaves behind."""

import ctypes
import errno
import fcntl
import gc
import mmap
import os
import resource
import shutil
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import pytest
import torch

from runner.backends.torch.activations import spill_file
from runner.backends.torch.activations.spill import Spill
from runner.backends.torch.activations.spill_file import SpillFile
from runner.errors import RequestError, UnsupportedError
from tests.support.stacks import MIB, ON_DISK, deep, flush, mibs

only_linux = pytest.mark.skipif(sys.platform != "linux", reason="looks into Linux")


@pytest.fixture
def on_disk():
    ON_DISK.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ON_DISK) as folder:
        yield Path(folder)


@pytest.fixture
def spill(on_disk):
    return Spill(SpillFile(on_disk))


def run(model, spill, batch=8):
    with spill.active():
        return model(torch.randn(batch, 3, 32, 32)).square().mean()


def test_one_descriptor_and_one_steps_room_however_the_graphs_end(on_disk):
    model = deep(4)
    gc.collect()
    descriptors = psutil.Process().num_fds()
    spill = Spill(SpillFile(on_disk))
    kept = run(model, spill)
    one_pass = spill.store.written_bytes
    first = torch.autograd.grad(kept, model[2][0].layers[0].weight, retain_graph=True)[0]
    for _ in range(3):
        run(model, spill).backward()
        run(model, spill)  # abandoned
        assert psutil.Process().num_fds() == descriptors + 1
    assert os.fstat(spill.store._descriptor).st_size < 2.1 * one_pass
    assert torch.equal(torch.autograd.grad(kept, model[2][0].layers[0].weight)[0], first)
    assert list(on_disk.iterdir()) == []
    spill.store._thread.submit(int).result()
    del spill, kept
    gc.collect()
    assert psutil.Process().num_fds() == descriptors


def test_the_forward_pass_does_not_wait_for_writes(spill, monkeypatch):
    disk_works, write = threading.Event(), os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *given: disk_works.wait(20) and write(*given))
    loss = run(deep(4), spill)
    assert mibs(spill) > 8
    assert os.fstat(spill.store._descriptor).st_size <= mmap.PAGESIZE
    disk_works.set()
    loss.backward()


def test_a_slow_disk_holds_the_forward_pass_back(spill, monkeypatch):
    done, behind, write = [0], [], os.pwrite

    def slowly(descriptor, pages, start):
        threading.Event().wait(0.05)
        behind.append(spill.store.written_bytes - done[0])
        done[0] += len(pages)
        return write(descriptor, pages, start)

    monkeypatch.setattr(os, "pwrite", slowly)
    with spill.active():
        states = torch.zeros(2 * MIB, requires_grad=True)
        for _ in range(12):
            states = states.tanh()
    spill.store._thread.submit(int).result()
    assert mibs(spill) >= 80
    assert max(behind) <= 40 * MIB


def test_reading_runs_a_little_ahead_of_the_backward_pass(spill, monkeypatch):
    model, asked, ahead, read = deep(), [], [], spill.store.read
    monkeypatch.setattr(spill.store, "read", lambda extent: asked.append(extent) or read(extent))
    with spill.active():
        states = torch.randn(16, 192, 16)
        for number, block in enumerate(model[2]):
            states = block(states)
            # A block saves three tensors. How many of its own were asked for before its turn?
            states.register_hook(lambda _, later=15 - number: ahead.append(len(asked) - 3 * later))
        loss = flush(states * 0)
    loss.backward()
    assert all(3 <= count <= 6 for count in ahead[1:-1]), ahead


def cached_share(descriptor):
    size = os.fstat(descriptor).st_size
    with mmap.mmap(descriptor, size) as mapping:
        pages = (ctypes.c_ubyte * -(-size // mmap.PAGESIZE))()
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapping)))
        assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(size), pages) == 0
    return sum(page & 1 for page in pages) / len(pages)


@only_linux
@pytest.mark.parametrize("has_direct", [True, False])
def test_the_page_cache_is_bypassed(on_disk, monkeypatch, has_direct):
    with (on_disk / "plain").open("w+b", buffering=0) as plain:
        plain.write(bytes(MIB))
        assert cached_share(plain.fileno()) == 1
        os.fsync(plain.fileno())
        os.posix_fadvise(plain.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        # Some kernels, such as gVisor, report every page as cached. There, only the calls can be checked.
        kernel_tells = cached_share(plain.fileno()) < 1
    calls = []
    advise = os.posix_fadvise
    monkeypatch.setattr(os, "posix_fadvise", lambda *given: calls.append(given) or advise(*given))
    if not has_direct:
        monkeypatch.delattr(os, "O_DIRECT")
    spill = Spill(SpillFile(on_disk))
    run(deep(4), spill).backward()
    assert has_direct or spill.store.cache_bypass == "eviction"
    assert mibs(spill) > 8
    descriptor = spill.store._descriptor
    if spill.store.cache_bypass == "eviction":
        assert calls[-1] == (descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    else:
        assert fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT
    assert not kernel_tells or cached_share(descriptor) < 0.01


def test_macos_is_asked_not_to_cache(on_disk, monkeypatch):
    calls = []
    monkeypatch.setattr(fcntl, "F_NOCACHE", 48, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda *given: calls.append(given[1:]))
    assert SpillFile(on_disk).cache_bypass == "F_NOCACHE"
    assert calls == [(48, 1)]


@only_linux
def test_a_folder_in_ram_is_refused_also_behind_a_link(on_disk):
    (on_disk / "link").symlink_to("/dev/shm")
    with pytest.raises(UnsupportedError, match=r"held in RAM.*offload\.dir"):
        SpillFile(on_disk / "link" / "new")
    assert not Path("/dev/shm/new").exists()


def test_a_folder_that_cannot_be_made(on_disk):
    (on_disk / "file").touch()
    with pytest.raises(RequestError, match=r"Cannot write activations in .*file.*offload\.dir"):
        SpillFile(on_disk / "file" / "below")


def test_a_disk_that_fills_up_is_explained_and_emptied(spill):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 * MIB, before[1]))
    try:
        with pytest.raises(UnsupportedError, match=r"is full after .* MB.*offload\.dir.*recompute"):
            run(deep(4), spill).backward()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert os.fstat(spill.store._descriptor).st_size == 0


def test_the_last_of_a_disk_is_left_free(spill, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=spill_file._RESERVE_BYTES)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UnsupportedError, match="is full"):
        run(deep(4), spill).backward()


def test_a_machine_that_hides_its_disks_is_still_written_to(on_disk, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr(shutil, "disk_usage", refuse)
    monkeypatch.setattr(psutil, "disk_partitions", refuse)
    spill = Spill(SpillFile(on_disk))
    run(deep(4), spill).backward()
    assert mibs(spill) > 8


def test_a_failed_read_gives_no_gradient(spill, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    model = deep(4)
    monkeypatch.setattr(os, "preadv", fail)
    with pytest.raises(UnsupportedError, match="failed: Input/output error"):
        run(model, spill).backward()
    assert model[2][0].layers[0].weight.grad is None
