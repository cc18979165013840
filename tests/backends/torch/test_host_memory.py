"""Offloading through pinned memory. Without a GPU, a stand-in makes each copy as late as a GPU may."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.backends.torch import activations
from runner.backends.torch.activations import host_memory
from runner.backends.torch.activations.host_memory import HostMemory
from runner.backends.torch.activations.staged_file import StagedSpillFile
from runner.backends.torch.activations.store import Store
from runner.common import machine
from runner.devices.cuda_copies import CopyStream
from runner.errors import TrialError
from tests.support.stacks import MIB, ON_DISK, assert_same, deep, managed, noisy_resnet, outcome


class LateStream:
    """Stands in for CUDA's streams: a queued copy is made only when something waits for it."""

    def __init__(self):
        self.queued, self.made, self.most_behind_bytes = [], 0, 0

    def queue(self, target, source):
        self.queued.append((target, source))
        behind = sum(len(part) for part, _ in self.queued[self.made :])
        self.most_behind_bytes = max(self.most_behind_bytes, behind)

    def record_event(self):
        return len(self.queued)

    def wait_stream(self, other):
        pass

    def wait_event(self, event):
        for target, source in self.queued[self.made : event]:
            target.copy_(source)
        self.made = max(self.made, event)


@contextmanager
def late_copies(chunk_bytes=2 * MIB, under_way_bytes=MIB):
    """Within this, activations=host runs on the CPU."""
    late, copy = LateStream(), torch.Tensor.copy_

    def copy_or_queue(target, source, non_blocking=False):
        return late.queue(target, source) if non_blocking else copy(target, source)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "Stream", lambda _: late)
        patch.setattr(torch.cuda, "current_stream", lambda _: late)
        patch.setattr(torch.cuda, "stream", nullcontext)
        patch.setattr(torch.Tensor, "copy_", copy_or_queue)
        patch.setattr(CopyStream, "pinned", lambda _, size: torch.full((size,), 255, dtype=torch.uint8))
        patch.setattr(host_memory, "_CHUNK_BYTES", chunk_bytes)
        patch.setattr(Store, "max_pending_bytes", under_way_bytes)
        for store in (HostMemory, StagedSpillFile):
            patch.setattr(store, "read_ahead_bytes", under_way_bytes)
        stream = CopyStream(torch.device("cpu"))
        stores = {"host": lambda: HostMemory(stream), "disk": lambda: StagedSpillFile(ON_DISK, stream)}
        patch.setattr(activations, "_store", lambda spec, *_: stores.get(spec.activations, lambda: None)())
        yield late


@settings(max_examples=8)
@given(st.sampled_from(["host", "disk"]), st.integers(50_000, 3 * MIB), st.integers(0, 2 * MIB))
def test_gradients_are_the_same_however_late_the_copies(mode, chunk_bytes, under_way_bytes):
    torch.manual_seed(0)
    model, images = noisy_resnet(), torch.randn(5, 3, 30, 30)
    with late_copies(chunk_bytes, under_way_bytes):
        ours, offloaded = outcome(model, images, mode)
    assert offloaded.spill.store.total_bytes() > MIB
    assert_same(ours, outcome(model, images)[0])


def test_copies_run_beside_the_passes_within_bounds_and_end_with_the_step():
    model = deep(8)
    optimizer = torch.optim.SGD(model.parameters())
    with late_copies() as late:
        offloaded = managed(model, "host")
        for _ in range(3):
            with offloaded.passes(optimizer):
                with offloaded.saving():
                    loss = model(torch.randn(2, 3, 32, 32)).sum()
                assert late.made < len(late.queued)
                loss.backward()
            assert late.made == len(late.queued)
    # Each block saves two tensors of 393 kB.
    store = offloaded.spill.store
    assert store.total_bytes() == 3 * 8 * 2 * 393_216
    assert len(store._chunks) == 3
    assert MIB <= late.most_behind_bytes <= 3 * MIB


def test_a_full_host_ends_the_trial_as_out_of_memory(monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 10**9)
    with late_copies(), pytest.raises(TrialError, match="Out of main memory") as caught:
        outcome(deep(2), torch.randn(2, 3, 32, 32), "host")
    assert caught.value.status == "oom"


@pytest.mark.parametrize("device", ["cpu", pytest.param("mps", marks=pytest.mark.mps)])
def test_where_the_memory_is_the_hosts_it_says_so(train, device):
    result = train("activations=host", f"device={device}").result
    assert result.status == "unsupported"
    assert f"would free nothing with device={device}" in result.reason
    assert "activations=recompute or activations=disk" in result.reason


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["host", "disk"])
@pytest.mark.parametrize("slowed", ["computing", "copying"])
def test_neither_stream_overtakes_the_other(monkeypatch, mode, slowed):
    """One stream is held up again and again, so that a missing wait gives other gradients."""
    model, images = deep(6), torch.randn(64, 3, 32, 32).cuda()
    plain, method = outcome(model, images)[0], "start" if mode == "host" else "copy_after"
    original = getattr(CopyStream, method)

    def held_up(stream, *arguments):
        with torch.cuda.stream(stream._stream):
            torch.cuda._sleep(5_000_000)
        return original(stream, *arguments)

    if slowed == "copying":
        monkeypatch.setattr(CopyStream, method, held_up)
    else:
        for block in model[2]:
            block.layers[1].register_forward_pre_hook(lambda *_: torch.cuda._sleep(20_000_000))
            block.layers[1].register_full_backward_pre_hook(lambda *_: torch.cuda._sleep(20_000_000))
    ours, offloaded = outcome(model, images, mode)
    assert offloaded.spill.store.total_bytes() > 200 * MIB
    assert_same(ours, plain)
