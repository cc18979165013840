"""Activations on disk: what is written, and that it comes back the same."""

import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from runner.backends.torch.activations.spill import Spill
from runner.backends.torch.activations.spill_file import SpillFile
from tests.support.stacks import MIB, ON_DISK, assert_same, flush, managed, mibs, noisy_resnet, outcome


@pytest.fixture
def spill():
    return Spill(SpillFile(ON_DISK))


def test_weights_and_other_lasting_tensors_are_not_written(spill, device):
    layer, table = nn.Linear(1024, 1024).to(device), torch.ones(1024, 1024).to(device)
    with spill.active():
        loss = flush(layer(table[:2].clone().requires_grad_()) * table[:2] / 1e4)
    loss.backward()
    assert spill.store.written_bytes == 0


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
            spill.store._thread.submit(int).result()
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
    assert activations.spill.store.written_bytes > 0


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
    assert spill.store.written_bytes > 0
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
    spill.store._thread.submit(int).result()
    assert storage() is None
    loss.backward()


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
