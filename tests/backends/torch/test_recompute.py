"""Recomputed activations, held against plain PyTorch."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import example, given, reject
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models import DenseNet, get_model

from runner.backends.torch.activations.blocks import find_blocks, named_blocks
from runner.errors import RequestError, TrialWarning
from runner.models.cifar_resnet import cifar_resnet
from runner.models.gpt import GPT
from runner.models.small import mlp
from tests.support.habits import HABITS, with_habit
from tests.support.stacks import MODES, assert_same, managed, noisy_resnet, outcome


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["fp32", "bf16"])
def test_gradients_and_statistics_are_bit_identical(device, mode, dtype):
    model, images = noisy_resnet(), torch.randn(8, 3, 32, 32).to(device)
    ours, activations = outcome(model, images, mode, dtype)
    assert_same(ours, outcome(model, images, dtype=dtype)[0])
    assert ours["3.0.branch.1.num_batches_tracked"] == 2
    assert mode == "recompute" or activations.spill.store.written_bytes > 0


@pytest.mark.mps
def test_dropout_is_replayed_on_mps_where_torch_forgets_it():
    def gradient(run):
        ones = torch.ones(1000, device="mps", requires_grad=True)
        outputs = run(ones)
        outputs.sum().backward()
        return torch.equal(ones.grad.cpu(), outputs.detach().cpu())

    model = nn.Sequential(nn.Dropout(0.5))
    with managed(model, "recompute", "mps", blocks=("0",)).saving():
        assert gradient(model)
    if torch.__version__ < "2.15":  # torch 2.16 replays it itself.
        assert not gradient(lambda ones: checkpoint(model, ones, use_reentrant=False))


def test_blocks_really_run_again_and_only_in_training():
    model, calls = noisy_resnet(), []
    model[3][0].branch[0].register_forward_hook(lambda *_: calls.append(1))
    names, activations = list(model.state_dict()), managed(model, "recompute")
    with activations.saving():
        loss = model(torch.randn(2, 3, 8, 8)).sum()
        assert list(model.state_dict()) == names
    loss.backward()
    assert len(calls) == 2
    model(torch.randn(2, 3, 8, 8)).sum().backward()
    assert len(calls) == 3
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("mode", ["recompute", "both"])
@pytest.mark.parametrize("kind", HABITS)
def test_awkward_blocks(mode, kind):
    model, states = with_habit(kind), torch.randn(600, 32)
    ours, activations = outcome(model, states, mode, passes=3, blocks=("Habit",))
    assert activations.recomputation.names == ["1", "2"]
    assert_same(ours, outcome(model, states, passes=3)[0])


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.inward, self.attention = nn.Linear(32, 32), nn.MultiheadAttention(32, 2, dropout=0.2)

    def forward(self, states):
        states = self.inward(states)
        return self.attention(states, states, value=states)[0]


def test_one_tensor_given_three_times_stays_one():
    model, states = Attends(), torch.randn(40, 16, 32)
    assert_same(outcome(model, states, "both", blocks=("attention",))[0], outcome(model, states)[0])


@pytest.mark.parametrize("mode", MODES)
def test_a_list_that_grows_after_the_call(mode):
    model, images = DenseNet(8, (3, 2), 16, drop_rate=0.2, num_classes=4), torch.randn(8, 3, 64, 64)
    assert_same(outcome(model, images, mode)[0], outcome(model, images)[0])


class Remembers(nn.Module):
    """Its blocks leave their outputs in a list, and in an object from which the next block reads."""

    class Block(nn.Linear):
        def forward(self, states, skips, cache):
            states = super().forward(states + sum(cache.layers[0].keys)).tanh()
            skips.append(states)
            cache.layers[0].keys = (*cache.layers[0].keys, states)
            return states.sin()

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(self.Block(32, 32) for _ in range(3))

    def forward(self, states):
        skips, cache = [], SimpleNamespace(layers=[SimpleNamespace(keys=())])
        for block in self.blocks:
            states = block(states, skips, cache=cache)
        return states + torch.stack(skips).sum(0)


@pytest.mark.parametrize("mode", ["recompute", "both"])
def test_a_block_that_changes_its_arguments(mode):
    model, states = Remembers(), torch.randn(600, 32)
    assert_same(outcome(model, states, mode, blocks=("blocks",))[0], outcome(model, states)[0])


@pytest.mark.cuda
def test_cudnns_recurrent_dropout_is_not_run_again():
    class Reads(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.LSTM(32, 32, num_layers=2, dropout=0.5)

        def forward(self, states):
            return self.layers(states)[0]

    model = nn.Sequential(Reads(), nn.Sequential(nn.Linear(32, 32), nn.Tanh()), nn.Linear(32, 2))
    states = torch.randn(5, 8, 32).cuda()
    with pytest.warns(TrialWarning, match="not recomputed, since cuDNN .*: 0"):
        ours, activations = outcome(model, states, "recompute", passes=1)
    assert activations.recomputation.names == ["1"]
    assert_same(ours, outcome(model, states, passes=1)[0])


def test_a_second_backward_pass_recomputes_alike():
    model = noisy_resnet()
    with managed(model, "both").saving():
        loss = model(torch.randn(8, 3, 32, 32)).square().sum()
    first, second = (torch.autograd.grad(loss, model[0].weight, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert model[1].num_batches_tracked == 1


LAYERS = {
    "linear": lambda: nn.Linear(64, 64),
    "relu": lambda: nn.Sequential(nn.Linear(64, 64), nn.ReLU(inplace=True)),
    "in_place": lambda: nn.LeakyReLU(inplace=True),
    "gelu": nn.GELU,
    "dropout": nn.Dropout,
    "rrelu": nn.RReLU,
    "batch_norm": lambda: nn.BatchNorm1d(64),
    "layer_norm": lambda: nn.LayerNorm(64),
}


@example(["linear", "rrelu", "relu"], "recompute")
@given(st.lists(st.sampled_from(list(LAYERS)), min_size=2, max_size=9), st.sampled_from(MODES))
def test_any_row_of_layers(names, mode):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Identity(), *(LAYERS[name]() for name in names))
    states = torch.randn(257, 64)
    try:
        plain, _ = outcome(model, states)
    except RuntimeError:  # Two layers in place, one after the other, fail in plain PyTorch too.
        reject()
    assert_same(outcome(model, states, mode)[0], plain)


def on_meta(build):
    with torch.device("meta"):
        return build()


@pytest.mark.parametrize(
    ("name", "kind", "count"),
    [
        ("resnet18", "BasicBlock", 8),
        ("densenet121", "_DenseLayer", 58),
        ("mobilenet_v3_small", "InvertedResidual", 11),
        ("convnext_tiny", "CNBlock", 18),
        ("vit_b_16", "EncoderBlock", 12),
    ],
)
def test_torchvisions_blocks_are_found(name, kind, count):
    blocks = find_blocks(on_meta(lambda: get_model(name)))
    assert [type(block.module).__name__ for block in blocks].count(kind) == count


def test_built_in_blocks_are_found():
    def names(model):
        return [block.name for block in find_blocks(model)]

    assert names(GPT(5, 8, 3, 1, 8, 0.0, False)) == ["blocks.0", "blocks.1", "blocks.2"]
    assert names(cifar_resnet(3, 10, depth=8)) == ["[0:2]", "[6:8]", "3", "4", "5"]
    assert names(mlp(4, 2)) == ["[0:3]", "[3:6]", "[6:8]"]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["layer1", "layer1.0", "fc"], ["layer1", "fc"]),
        (["layer[12].*"], ["layer1.0", "layer1.1", "layer2.0", "layer2.1"]),
        (["MaxPool2d"], ["maxpool"]),
    ],
)
def test_blocks_by_name_pattern_or_class(patterns, expected):
    assert [
        block.name for block in named_blocks(on_meta(lambda: get_model("resnet18")), patterns)
    ] == expected


def test_a_list_stands_for_its_members():
    model = nn.ModuleDict({"stack": nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])})
    assert [block.name for block in named_blocks(model, ["stack"])] == ["stack.0", "stack.1"]


def test_a_wrong_name_gets_the_right_ones():
    with pytest.raises(RequestError, match=r"no module 'layr1'. Did you mean 'layer1'\? .* layer1.0, "):
        named_blocks(on_meta(lambda: get_model("resnet18")), ["layr1"])


def test_a_model_without_blocks_says_so():
    with pytest.warns(TrialWarning, match="Nothing was recomputed"):
        assert managed(nn.Linear(2, 2), "recompute").recomputation is None
