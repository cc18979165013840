"""Hugging Face models and LoRA in MLX, and the adapters in peft and in mlx-lm."""

import json

import mlx.core as mx
import pandas as pd
import pytest
import torch

import runner
from runner.backends.mlx.network import Network
from runner.tools.doctor.probes import check_step
from tests.backends.mlx.test_training import assert_alike
from tests.inference.conftest import finished
from tests.support import small, spec_of
from tests.support.hf_models import chats, reviews, save_tiny, tiny, tuning

TWENTY = ("steps=20", "log_every=1", "eval_every=20", "drop_last=true")
MLX = ("framework=mlx", "compile=false")

slow, long = pytest.mark.slow, pytest.mark.long


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        pytest.param("llama", ("adapter.targets=[q_proj,down_proj]", "adapter.alpha=24"), marks=slow),
        pytest.param(
            "llama",
            ("activations=recompute", "accumulation=2", "batch=2", "dataset.generations=1"),
            marks=long,
        ),
        pytest.param("llama", ("compile=true", "dataset.pack=false"), marks=long),
        pytest.param("gpt2", (), marks=long),
    ],
)
def test_lora_follows_torch_and_loads_in_peft_and_mlx_lm(train, tmp_path, kind, settings):
    import peft
    import transformers

    mlx_lm = pytest.importorskip("mlx_lm.utils")
    rows = (
        chats(60) if kind == "llama" else [{"text": row["messages"][0]["content"] * 3} for row in chats(60)]
    )
    settings = (*tuning(tmp_path / "data", kind, rows), "adapter=lora", "lr=0.003", *TWENTY, *settings)
    found, expected = finished(tmp_path / "mlx", *MLX, *settings), train(*settings, "compile=false")
    assert_alike(found, expected)
    assert found.result.learned is expected.result.learned is True
    assert not [warning for warning in found.result.warnings if "could not" in warning]
    if "dataset.generations=1" in settings:
        ours, theirs = (json.loads(each.folder.diagnostics_file.read_text()) for each in (found, expected))
        assert ours["generations"] == theirs["generations"] != []

    ids = torch.arange(5, 25)[None]
    logits = runner.load(found.folder.path).module(ids).logits
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny(kind))
    assert (base(ids).logits - logits).abs().max() > 0.1
    in_peft = peft.PeftModel.from_pretrained(base, found.folder.adapter_dir)
    torch.testing.assert_close(in_peft(ids).logits, logits, rtol=0, atol=1e-4)
    in_mlx_lm, _ = mlx_lm.load(
        str(as_published(kind, tmp_path)), adapter_path=str(found.folder.adapter_dir / "mlx_lm")
    )
    torch.testing.assert_close(torch.tensor(in_mlx_lm(mx.array(ids)).tolist()), logits, rtol=0, atol=1e-4)


def as_published(kind, tmp_path):
    """mlx-lm reads GPT-2 only as OpenAI's files name it, and not as transformers saves it today."""
    if kind != "gpt2":
        return tiny(kind)
    folder = save_tiny(tmp_path / "gpt2", kind, n_ctx=128)
    weights = {
        name.removeprefix("transformer."): x for name, x in mx.load(str(folder / "model.safetensors")).items()
    }
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return folder


@long
def test_a_whole_language_model_follows_torch(train, in_mlx, tmp_path):
    """Its head is its embedding, so that gets two gradients."""
    settings = (*tuning(tmp_path / "data", rows=chats(60)), *TWENTY, "optimizer=sgd")
    assert_alike(in_mlx(*settings), train(*settings))


@long
def test_texts_of_several_widths_are_all_translated_in_warm_up(train, in_mlx, tmp_path, monkeypatch):
    data = reviews(tmp_path / "reviews.csv")
    table = pd.read_csv(tmp_path / "reviews.csv")
    table.loc[::12, "review"] += " film" * 200
    table.to_csv(tmp_path / "reviews.csv", index=False)
    model = save_tiny(tmp_path / "bert", "bert", max_position_embeddings=256)
    config = model / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_max_length": 256}))
    settings = (
        "model=hf",
        f"model.repo={model}",
        *data,
        "dataset.text=review",
        "dataset.target=label",
        *TWENTY,
    )
    settings += ("adapter=lora", "batch=4", "optimizer=sgd")
    widths, translate = [], Network._translate_objective

    def note(network, inputs, targets):
        widths.append(inputs["input_ids"].shape[1])
        return translate(network, inputs, targets)

    monkeypatch.setattr(Network, "_translate_objective", note)
    found = in_mlx(*settings)
    assert_alike(found, train(*settings))
    assert sorted(widths) == [128, 256]
    assert not [warning for warning in found.result.warnings if "translated" in warning]


@long
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_doctor_passes_lora(tmp_path, precision):
    check = check_step(spec_of(*small(*MLX, *tuning(tmp_path), "adapter=lora", f"precision={precision}")))
    assert check.passed, check.verdict


@long
def test_lora_trains_on_a_halved_base(train, in_mlx, tmp_path):
    settings = (*tuning(tmp_path, rows=chats(60)), *TWENTY, "adapter=lora", "precision=bf16", "optimizer=sgd")
    found, expected = in_mlx(*settings), train(*settings)
    assert {weight.dtype for weight in found.weights.values()} == {torch.float32}
    assert found.series("train", "loss") == pytest.approx(expected.series("train", "loss"), rel=0.01)
    assert found.metrics.val_loss == pytest.approx(expected.metrics.val_loss, rel=0.01)
