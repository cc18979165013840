"""Hugging Face models on labelled texts and on images, and LoRA on other models."""

import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers
from PIL import Image

from runner.errors import RequestError
from runner.models.raschka_gpt2 import build
from tests.fine_tuning.test_language_model import backend_of
from tests.support import spec_of
from tests.support.hf_models import hf, reviews, tiny


@pytest.mark.parametrize(
    ("kind", "columns", "target"),
    [("bert", "review", "label"), ("bert", "review,title", "stars"), ("gpt2", "review", "label")],
)
def test_a_batchs_loss_is_that_of_transformers_on_each_text_alone(tmp_path, kind, columns, target):
    table = reviews(tmp_path / "reviews.csv")
    backend = backend_of(
        *hf(kind), *table, f"dataset.text=[{columns}]", f"dataset.target={target}", "batch=60"
    )
    frame, model = pd.read_csv(tmp_path / "reviews.csv"), backend.model
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny(kind))
    by_ids = {
        tuple(encoded["input_ids"][0].tolist()): (encoded, row[target])
        for _, row in frame.iterrows()
        if (encoded := tokenizer(*row[columns.split(",")], return_tensors="pt"))
    }
    inputs, targets = backend.step.prepare(next(backend.data.train.batches(0)))
    samples = [
        by_ids[tuple(ids[mask == 1].tolist())]
        for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
    ]
    values = np.array([value for _, value in samples])
    labels = (
        (values - values.mean()) / values.std()
        if target == "stars"
        else np.unique(values, return_inverse=True)[1]
    )
    labels = torch.tensor(labels, dtype=targets.dtype)
    expected = [
        model(**encoded, labels=label[None]).loss for (encoded, _), label in zip(samples, labels, strict=True)
    ]
    assert len(samples) == 48
    assert backend.step.forward(inputs, targets).item() == pytest.approx(
        torch.stack(expected).mean().item(), rel=1e-4
    )


@pytest.mark.parametrize(
    "settings", [("adapter=lora", "lr=0.02"), ("model.freeze=[bert.embeddings]", "lr=0.005")], ids=str
)
def test_a_new_head_is_trained_and_the_model_learns(train, tmp_path, device, settings):
    table = (*reviews(tmp_path / "reviews.csv"), "dataset.text=review", "dataset.target=label")
    trained = train(*hf("bert"), *table, *settings, "epochs=8", f"device={device}")
    assert trained.metrics.val_accuracy == 1
    assert "classifier.weight" in trained.weights
    assert not [name for name in trained.weights if "embeddings" in name]


def test_a_new_head_stays_in_fp32_on_a_half_precision_base(tmp_path):
    table = (*reviews(tmp_path / "reviews.csv"), "dataset.text=review", "dataset.target=label")
    model = backend_of(*hf("bert"), *table, "adapter=lora", "precision=fp16").model
    assert model.classifier.weight.dtype == torch.float32
    assert model.bert.embeddings.word_embeddings.weight.dtype == torch.float16


def test_texts_that_are_cut_or_empty_are_reported(train, tmp_path):
    table = reviews(tmp_path / "reviews.csv")
    frame = pd.read_csv(tmp_path / "reviews.csv")
    frame.loc[3:5, "review"] = ["z" * 200, None, "NA"]
    frame.to_csv(tmp_path / "reviews.csv", index=False)
    said = " ".join(train(*hf("bert"), *table, "dataset.text=review", "dataset.target=label").result.warnings)
    assert "1 of the 60 texts are cut to 128 tokens, the longest from 202" in said
    assert "'review' is empty in 1 of the 60 rows" in said
    assert "reviews.csv, line 6" in said


def image_folder(folder):
    random = np.random.default_rng(0)
    for number in range(20):
        (folder / str(number % 2)).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 100, (16, 16, 3)) + 150 * (number % 2)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number % 2}/{number}.png")
    return "dataset=folder", f"dataset.path={folder}", f"data_dir={folder.parent / 'cache'}"


def test_an_image_model_gets_what_its_own_processor_gives(tmp_path):
    backend = backend_of(*hf("vit"), *image_folder(tmp_path / "images"), "batch=1")
    inputs, _ = backend.data.val.prepare(next(backend.data.val.batches(0)), torch.contiguous_format)
    image = Image.open(tmp_path / "images" / backend.data.examples.name(0))
    processor = transformers.AutoImageProcessor.from_pretrained(tiny("vit"))
    torch.testing.assert_close(inputs, processor(image, return_tensors="pt")["pixel_values"])


@pytest.mark.parametrize("size", ["null", "24"])
def test_an_image_model_learns_at_its_own_size_or_at_another(train, tmp_path, size):
    data = (*image_folder(tmp_path / "images"), f"dataset.size={size}")
    trained = train(*hf("vit"), *data, "adapter=lora", "epochs=6", "lr=0.02")
    assert trained.metrics.val_accuracy == 1
    assert trained.result.config["dataset"]["size"] == (16 if size == "null" else 24)


@pytest.mark.parametrize("model", ["mlp", "lenet"])
def test_lora_on_a_built_in_model_loads_in_peft(train, model):
    base = train(f"model={model}")
    settings = (f"model={model}", f"model.pretrained={base.folder.checkpoint_file}")
    trained, plain = train(*settings, "adapter=lora", "lr=0.01"), backend_of(*settings)
    assert trained.result.applied.trained_parameters == sum(x.numel() for x in trained.weights.values())
    assert trained.result.applied.trained_parameters < base.result.applied.parameters / 2
    loaded = peft.PeftModel.from_pretrained(plain.model, trained.folder.adapter_dir).eval()
    batches = [plain.data.val.prepare(batch, torch.contiguous_format) for batch in plain.data.val.batches(0)]
    inputs, labels = map(torch.cat, zip(*batches, strict=True))
    loss = torch.nn.functional.cross_entropy(loaded(inputs), labels)
    assert loss.item() == pytest.approx(trained.metrics.val_loss, rel=1e-5)


def nested():
    """Its head is called 1, which is also how the name of its first linear layer ends."""
    body = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 16), torch.nn.LayerNorm(16))
    return torch.nn.Sequential(body, torch.nn.Linear(16, 10))


def test_only_the_head_of_a_users_model_is_trained_in_full(train):
    settings = ("model=lenet", f"model._target_={__name__}.nested")
    trained, plain = train(*settings, "adapter=lora", "lr=0.01"), backend_of(*settings)
    assert trained.result.applied.trained_parameters == 8 * (3072 + 16) + 17 * 10
    loaded = peft.PeftModel.from_pretrained(plain.model, trained.folder.adapter_dir)
    found = dict(loaded.base_model.model.state_dict())
    torch.testing.assert_close(found, trained.weights)


def test_raschkas_classifier_is_gpt2_read_at_the_last_padded_position():
    model, ids = build(2, 12, repo=str(tiny("gpt2"))), torch.tensor([[5, 6, 7]])
    padded = torch.tensor([[5, 6, 7, *[2] * 9]])
    states = transformers.GPT2Model.from_pretrained(tiny("gpt2"))(padded).last_hidden_state
    torch.testing.assert_close(model(ids), model.head(states[:, -1]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (("model=gpt", "dataset=jsonl", "dataset.path=x"), "has no tokenizer for them. Use model=hf"),
        (("model=mlp", "dataset=table", "dataset.path=x", "dataset.text=a"), "has no tokenizer for them"),
        (("model=hf", "model.repo=a/b", "dataset=table", "dataset.path=x"), "with dataset.text="),
        (("model=hf", "model.repo=a/b", "dataset=shakespeare"), "Use dataset=jsonl"),
        (("model=mlp", "dataset=table", "dataset.path=x", "dataset.context=8"), "no use for dataset.context"),
        (("adapter=lora", "model.freeze=true"), "leaves no layer for the adapter"),
        (("adapter=lora", "adapter.rank=0"), "adapter.rank"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(settings, message):
    with pytest.raises(RequestError, match=message):
        spec_of(*settings)


@pytest.mark.long
def test_raschkas_classifier_starts_from_his_published_logits():
    """It downloads GPT-2."""
    torch.manual_seed(123)
    logits = build(2, 4, repo="openai-community/gpt2")(torch.tensor([[5211, 345, 423, 640]]))
    assert logits[0].tolist() == pytest.approx([-3.5983, 3.9902], abs=1e-4)
