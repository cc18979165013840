"""Activations on disk: what is written, how, and what is left behind."""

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
import weakref
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from runner.errors import RequestError, UnsupportedError
from runner.training.activations import spill_file
from runner.training.activations.spill import Spill
from runner.training.activations.spill_file import SpillFile
from tests.stacks import ON_DISK, assert_same, deep, managed, noisy_resnet, outcome

MIB = 2**20
only_linux = pytest.mark.skipif(sys.platform != "linux", reason="looks into Linux")


@pytest.fixture
def on_disk():
    ON_DISK.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ON_DISK) as folder:
        yield Path(folder)


@pytest.fixture
def spill(on_disk):
    return Spill(SpillFile(on_disk))


def flush(tensor):
    """One more saved tensor, which is when the earlier ones are written."""
    return tensor.sum().exp().sin()


def mibs(spill):
    return round(spill.file.written_bytes / MIB)


def test_weights_and_other_lasting_tensors_are_not_written(spill, device):
    layer, table = nn.Linear(1024, 1024).to(device), torch.ones(1024, 1024).to(device)
    with spill.active():
        loss = flush(layer(table[:2].clone().requires_grad_()) * table[:2] / 1e4)
    loss.backward()
    assert spill.file.written_bytes == 0


def test_a_storage_that_is_saved_three_times_is_written_once(spill, device):
    start = torch.zeros(512, 512).to(device).requires_grad_()
    with spill.active():
        shared = start.exp()
        total = shared.T.sin().sum() + shared[1:].cos().sum()
        del shared
        flush(total / 1e6).backward()
    assert mibs(spill) == 1


def test_a_reused_address_is_not_taken_for_the_same_tensor(spill):
    memory, weight = torch.empty(MIB // 4).numpy(), torch.ones(MIB // 4, requires_grad=True)
    with spill.active():
        loss = 0
        for value in (1.0, 10.0, 100.0):
            memory[:] = value
            loss = loss + (weight * torch.from_numpy(memory)).sum()
            flush(weight[:1])
            spill.file._thread.submit(int).result()
    loss.backward()
    assert mibs(spill) == 3
    assert (weight.grad == 111).all()


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_recurrent_layers_which_overwrite_one_storage_piece_by_piece(kind):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = kind(16, 64)

        def forward(self, states):
            return self.layer(states)[0]

    model, states = Recurrent(), torch.randn(5, 128, 16)
    ours, activations = outcome(model, states, "disk")
    assert_same(ours, outcome(model, states)[0])
    assert activations.spill.file.written_bytes > 0


class Remembers(torch.autograd.Function):
    """Hands out what the backward pass gets for a saved tensor."""

    @staticmethod
    def forward(ctx, anchor, tensor, found):
        ctx.save_for_backward(tensor)
        ctx.found = found
        return anchor.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.found += ctx.saved_tensors
        return gradient, None, None


@given(
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.bool, torch.int64, torch.cfloat]),
    st.tuples(*[st.integers(41, 60)] * 3),
    st.permutations([0, 1, 2]),
    st.tuples(st.integers(0, 9), st.integers(1, 3)),
    st.booleans(),
)
def test_values_types_and_strides_come_back(dtype, shape, order, cut, expands):
    def make():
        values = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 9
        tensor = values.round().to(dtype).permute(order)[cut[0] :: cut[1]]
        return tensor.expand(2, *tensor.shape) if expands else tensor

    spill, found, expected = Spill(SpillFile(ON_DISK)), [], make()
    with spill.active():
        loss = flush(Remembers.apply(torch.ones(1, requires_grad=True), make(), found))
    loss.backward()
    assert spill.file.written_bytes > 0
    assert (found[0].stride(), found[0].storage_offset()) == (expected.stride(), expected.storage_offset())
    assert found[0].dtype == dtype
    assert torch.equal(found[0], expected)


def test_channels_last_rounds_alike():
    model = noisy_resnet().to(memory_format=torch.channels_last)
    images = torch.randn(8, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    assert_same(outcome(model, images, "disk")[0], outcome(model, images)[0])


def test_a_sparse_tensor_stays_in_memory(spill):
    dense = torch.ones(300, 300, requires_grad=True)
    with spill.active():
        loss = torch.sparse.mm(torch.eye(300).to_sparse() * 2, dense).sum()
    loss.backward()
    assert (dense.grad == 2).all()


@pytest.mark.parametrize("size", [4, MIB], ids=["kept", "spilled"])
def test_a_change_in_place_is_still_caught(spill, device, size):
    with spill.active():
        saved = torch.zeros(size).to(device).requires_grad_().exp()
        total = saved.sum()
        saved[:2].mul_(2)
        del saved
        loss = flush(total * 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_memory_is_really_freed(spill, device):
    with spill.active():
        saved = torch.zeros(MIB).to(device).requires_grad_().exp()
        storage, total = weakref.ref(saved.untyped_storage()), saved.sum()
        del saved
        assert storage() is not None
        loss = flush(total * 0)
    spill.file._thread.submit(int).result()
    assert storage() is None
    loss.backward()


def run(model, spill, batch=8):
    with spill.active():
        return model(torch.randn(batch, 3, 32, 32)).square().mean()


def test_one_descriptor_and_one_steps_room_however_the_graphs_end(on_disk):
    model = deep(4)
    gc.collect()
    descriptors = psutil.Process().num_fds()
    spill = Spill(SpillFile(on_disk))
    kept = run(model, spill)
    one_pass = spill.file.written_bytes
    first = torch.autograd.grad(kept, model[2][0].layers[0].weight, retain_graph=True)[0]
    for _ in range(3):
        run(model, spill).backward()
        run(model, spill)  # abandoned
        assert psutil.Process().num_fds() == descriptors + 1
    assert os.fstat(spill.file._descriptor).st_size < 2.1 * one_pass
    assert torch.equal(torch.autograd.grad(kept, model[2][0].layers[0].weight)[0], first)
    assert list(on_disk.iterdir()) == []
    spill.file._thread.submit(int).result()
    del spill, kept
    gc.collect()
    assert psutil.Process().num_fds() == descriptors


def test_the_forward_pass_does_not_wait_for_writes(spill, monkeypatch):
    disk_works, write = threading.Event(), os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *given: disk_works.wait(20) and write(*given))
    loss = run(deep(4), spill)
    assert mibs(spill) > 8
    assert os.fstat(spill.file._descriptor).st_size <= mmap.PAGESIZE
    disk_works.set()
    loss.backward()


def test_a_slow_disk_holds_the_forward_pass_back(spill, monkeypatch):
    done, behind, write = [0], [], os.pwrite

    def slowly(descriptor, pages, start):
        threading.Event().wait(0.05)
        behind.append(spill.file.written_bytes - done[0])
        done[0] += len(pages)
        return write(descriptor, pages, start)

    monkeypatch.setattr(os, "pwrite", slowly)
    with spill.active():
        states = torch.zeros(2 * MIB, requires_grad=True)
        for _ in range(12):
            states = states.tanh()
    spill.file._thread.submit(int).result()
    assert mibs(spill) >= 80
    assert max(behind) <= 40 * MIB


def test_reading_runs_a_little_ahead_of_the_backward_pass(spill, monkeypatch):
    model, asked, ahead, read = deep(), [], [], spill.file.read
    monkeypatch.setattr(spill.file, "read", lambda extent: asked.append(extent) or read(extent))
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
        if cached_share(plain.fileno()) == 1:
            pytest.skip("this kernel does not tell what it caches")
    if not has_direct:
        monkeypatch.delattr(os, "O_DIRECT")
    spill = Spill(SpillFile(on_disk))
    run(deep(4), spill).backward()
    assert has_direct or spill.file.cache_bypass == "eviction"
    assert mibs(spill) > 8
    assert cached_share(spill.file._descriptor) < 0.01


def test_macos_is_asked_not_to_cache(on_disk, monkeypatch):
    calls = []
    monkeypatch.setattr(fcntl, "F_NOCACHE", 48, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda *given: calls.append(given[1:]))
    assert SpillFile(on_disk).cache_bypass == "F_NOCACHE"
    assert calls == [(48, 1)]


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs a folder in RAM")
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
    assert os.fstat(spill.file._descriptor).st_size == 0


def test_the_last_of_a_disk_is_left_free(spill, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=spill_file._RESERVE_BYTES)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UnsupportedError, match="is full"):
        run(deep(4), spill).backward()


def test_a_failed_read_gives_no_gradient(spill, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    model = deep(4)
    monkeypatch.setattr(os, "preadv", fail)
    with pytest.raises(UnsupportedError, match="failed: Input/output error"):
        run(model, spill).backward()
    assert model[2][0].layers[0].weight.grad is None


def test_the_optimizers_state_is_away_during_the_passes(device):
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256)).to(device)
    optimizer, activations = torch.optim.Adam(model.parameters()), managed(model, "disk", device)

    def held(rows):
        with activations.passes(optimizer):
            with activations.saving():
                loss = flush(model(torch.ones(rows, 256).to(device)) / 1e6)
            loss.backward()
            during = optimizer.state[model[0].weight].get("exp_avg", torch.ones(1)).numel()
        optimizer.step()
        return during

    # The state is 1 MiB, and moves only once a step has written eight times as much.
    assert [held(rows) for rows in (512, 512, 8192, 8192)] == [1, 256**2, 256**2, 0]
    assert optimizer.state[model[0].weight]["exp_avg"].shape == (256, 256)
