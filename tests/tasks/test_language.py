"""Language modelling through the same loop, held against plain PyTorch."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from runner.data.loaders.sampler import Sampler
from runner.data.text import from_file
from runner.errors import RequestError
from runner.models.gpt import GPT
from tests.backends.torch.test_speedups import ROUNDING, largest_gap

TEXT = "".join(f"{n} × {n} = {n * n}\n" for n in range(200))  # noqa: RUF001
SHAPE = {"layers": 2, "heads": 2, "width": 32}


@pytest.fixture
def tiny(tmp_path):
    file = tmp_path / "my text, é.txt"
    file.write_text(TEXT, encoding="utf-8")
    shape = [f"model.{key}={value}" for key, value in SHAPE.items()]
    return ("model=gpt", *shape, "dataset=text", f"dataset.path={file}", "dataset.context=16", "batch=24")


def test_losses_are_those_of_plain_pytorch(train, tiny, device):
    vocabulary = sorted(set(TEXT))
    tokens = torch.tensor([vocabulary.index(character) for character in TEXT])
    seen, held_out = (part.unfold(0, 17, 16) for part in tokens.tensor_split([int(0.9 * len(tokens))]))
    torch.manual_seed(0)
    model, losses = GPT(len(vocabulary), 16, **SHAPE, dropout=0, bias=False), []
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": 5},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, 0.003)

    def loss_of(windows):
        return functional.cross_entropy(model(windows[:, :-1]).transpose(1, 2), windows[:, 1:])

    for windows in seen.split(24) * 2:
        optimizer.zero_grad()
        (loss := loss_of(windows)).backward()
        optimizer.step()
        losses.append(loss.item())

    settings = ("shuffle=false", "epochs=2", "scheduler=constant", "lr=0.003", "optimizer.weight_decay=5")
    trained = train(*tiny, *settings, "decay=matrices", f"device={device}")
    metrics = trained.metrics
    assert trained.series("train", "loss") == pytest.approx(losses, rel=1e-4)
    assert metrics.val_loss == pytest.approx(loss_of(held_out).item(), rel=1e-4)
    assert metrics.val_accuracy == pytest.approx(
        (model(held_out[:, :-1]).argmax(2) == held_out[:, 1:]).float().mean().item(), abs=0.01
    )
    assert metrics.val_perplexity == pytest.approx(math.exp(metrics.val_loss))
    assert metrics.tokens_per_second == pytest.approx(16 * metrics.samples_per_second)
    assert metrics.best_val_loss == min(trained.series("val", "loss"))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_fast_and_plain_agree(train, tiny, device, precision):
    common = (
        *tiny,
        f"device={device}",
        f"precision={precision}",
        "model.dropout=0.1",
        "accumulation=2",
        "steps=12",
    )
    fast, plain = train(*common), train(*common, "engine=plain")
    assert fast.result.applied.speedups["cuda_graph"] == (device == "cuda")
    assert largest_gap(fast, plain) < ROUNDING[precision]


def test_a_block_is_torchs_causal_pre_norm_layer():
    torch.manual_seed(0)
    block = GPT(11, 16, **SHAPE, dropout=0, bias=True).blocks[0]
    layer = nn.TransformerEncoderLayer(32, 2, 128, 0, "gelu", batch_first=True, norm_first=True)
    attention = block.attend[1]
    layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias = (
        attention.inward.weight,
        attention.inward.bias,
    )
    layer.self_attn.out_proj, layer.linear1, layer.linear2 = attention.outward, block.think[1], block.think[3]
    nn.init.normal_(attention.inward.weight, std=0.3)  # sharp enough for a wrong split of the heads to show
    states = torch.randn(3, 16, 32)
    torch.testing.assert_close(
        block(states), layer(states, nn.Transformer.generate_square_subsequent_mask(16))
    )


def test_nanogpts_parameter_count():
    model = GPT(65, 256, layers=6, heads=6, width=384, dropout=0.2, bias=False)
    assert sum(parameter.numel() for parameter in model.parameters()) == 10_745_088


def test_shuffled_windows_start_anywhere_and_stay_inside():
    sampler = Sampler(5, 5, 2, shuffle=True, context=8)  # 41 tokens
    assert {start for epoch in range(100) for start in sampler.rows(epoch)[:, 0].tolist()} == set(range(33))


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding=encoding, newline=newline)
    data = from_file(tmp_path / "text", 0.1)
    assert "".join(data.vocabulary[token] for token in torch.cat([data.train, data.val])) == TEXT


def test_bad_text_is_explained(train, tiny, tmp_path):
    (tmp_path / "binary").write_bytes(b"\x89PNG\0")
    with pytest.raises(RequestError, match="binary is not UTF-8"):
        from_file(tmp_path / "binary", 0.1)
    assert "too few for dataset.context=900" in train(*tiny, "dataset.context=900").result.reason
    assert "multiple of model.heads" in train(*tiny, "model.heads=5").result.reason
