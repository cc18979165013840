"""The page's examples work as they are written, and give the losses of a plain PyTorch loop."""

import importlib
import shlex
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from runner.tasks import Task
from runner.tools.doctor.probes import check_step
from tests.docs.pages import ROOT, nodes, parsed, text_of
from tests.ports.plain import Plain, seeded
from tests.support import spec_of, train_here

PAGE = ROOT / "docs/own-task.md"
BLOCKS = nodes(parsed(PAGE), "fence")
FILES = {text_of(block.previous_sibling).removesuffix(":"): block.content for block in BLOCKS if block.info}
COMMANDS = [shlex.split(block.content)[3:] for block in BLOCKS if not block.info]
AS_PLAIN = ("device=cpu", "shuffle=false", "scheduler=constant", "optimizer=adam", "log_every=1")


@pytest.fixture(autouse=True)
def _in_the_users_folder(tmp_path, monkeypatch):
    for name, content in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in FILES:
        sys.modules.pop(name.removesuffix(".py"), None)


def command_for(model):
    (arguments,) = [each for each in COMMANDS if f"model={model}" in each]
    return (*arguments, *AS_PLAIN, "dataset.limit=null", "dataset.val_limit=null")


def plainly(model, arguments, collate=None, others=()):
    spec = spec_of(*arguments)
    return Plain(
        model, torch.optim.Adam([*model.parameters(), *others], spec.lr), spec.batch, collate
    ), spec.epochs


def test_the_lstm(tmp_path):
    page, arguments = importlib.import_module("sequences"), command_for("reader")
    data, model = seeded(page.walks), seeded(lambda: page.Reader(2))

    def loss(samples):
        steps = [sample["steps"] for sample in samples]
        outputs = model(pad_sequence(steps, batch_first=True), torch.tensor(list(map(len, steps))))
        return functional.cross_entropy(outputs["logits"], torch.tensor([each["label"] for each in samples]))

    plain, epochs = plainly(model, arguments, list)
    trained = train_here(tmp_path / "0", *arguments)
    plain.fit(data, loss, epochs).assert_matches(trained, 1e-3)
    assert (trained.result.task, trained.result.learned) == ("classification", True)
    assert "'label'" in trained.result.applied.task_reason
    assert "'logits'" in trained.result.applied.task_reason


def test_the_autoencoder(tmp_path):
    page, arguments = importlib.import_module("autoencoder"), command_for("autoencoder")
    data, model = page.digits(), seeded(lambda: page.model(64))
    plain, epochs = plainly(model, arguments)
    plain.fit(data, lambda batch: page.loss(model, batch, 0.1)[0], epochs)
    trained = train_here(tmp_path / "0", *arguments)
    plain.assert_matches(trained, 1e-4)
    pixels = torch.stack(data[1])
    assert trained.result.scores["val"]["mae"] == pytest.approx(
        (model(pixels) - pixels).abs().mean().item(), 1e-4
    )
    assert trained.result.learned


def test_the_two_heads(tmp_path):
    page, arguments = importlib.import_module("two_heads"), command_for("two_heads")
    data, model, task = seeded(page.points), seeded(page.Net), page.Both()
    plain, epochs = plainly(model, arguments, others=task.parameters())
    plain.fit(data, lambda batch: task.loss(model(batch["x"]), (batch["side"], batch["height"])), epochs)
    trained = train_here(tmp_path / "0", *arguments)
    plain.assert_matches(trained, 1e-4)
    assert trained.result.learned


def test_faster_rcnn_and_its_batch_norm_never_sees_the_validation_data(tmp_path):
    page, arguments = importlib.import_module("detection"), command_for("faster_rcnn")
    data, model = seeded(page.squares), seeded(page.faster_rcnn)

    def loss(batch):
        if not torch.is_grad_enabled():
            for layer in model.modules():
                layer.training = not isinstance(layer, nn.BatchNorm2d) and layer is not model.transform
        return sum(model(*batch).values())

    plain, epochs = plainly(model, arguments, lambda samples: list(map(list, zip(*samples, strict=True))))
    plain.fit(data, loss, epochs)
    trained = train_here(tmp_path / "0", *arguments, "engine=plain", "profile=true", "profiler.steps=1")
    plain.assert_matches(trained, 1e-4)
    assert trained.weights["backbone.1.num_batches_tracked"] == trained.metrics.steps == 8
    scores = dict(trained.result.scores["val"])
    assert (trained.result.task, len(scores)) == ("model_loss", 5)
    assert scores.pop("loss") == pytest.approx(sum(scores.values()))
    assert trained.metrics.flops_per_sample > 0
    assert trained.folder.profile_file.exists(), trained.result.warnings
    check = check_step(spec_of(*arguments))
    assert check.passed, check


def test_the_page_names_every_method_that_must_be_written():
    assert [name for name in Task.__abstractmethods__ if f"`{name}(" not in PAGE.read_text()] == []
