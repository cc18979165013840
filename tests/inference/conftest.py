import json
import signal
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from runner.cli import jobs
from runner.cli.main import main
from runner.records.files import write_record
from runner.trial import worker
from tests.support import train_here


class _InThisProcess:
    """Stands in for the child process, which would spend seconds importing torch."""

    def __init__(self, reuse_imports):
        pass

    @contextmanager
    def start(self, function, arguments, log, environment):
        getattr(worker, function)(*json.loads(json.dumps(arguments)))
        yield SimpleNamespace(wait=lambda seconds: 0)

    def close(self):
        pass


@pytest.fixture
def cli(monkeypatch, capfd, tmp_path):
    """Runs a command in an empty folder, and returns its status and what it printed."""
    monkeypatch.setattr(jobs, "Children", _InThisProcess)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capfd.readouterr()
        status = main(list(map(str, arguments)))
        return SimpleNamespace(status=status, **capfd.readouterr()._asdict())

    return run


@pytest.fixture
def evaluate(cli):
    def run(trained, *arguments):
        done = cli("evaluate", trained.folder.path, *arguments, "--format", "json")
        assert done.status == 0, done.err
        return json.loads(done.out)["scores"]

    return run


def finished(path, *overrides):
    """A trial's folder as a sweep leaves it, but with no sweep around it."""
    trained = train_here(path / "0", "workers=0", f"data_dir={path / 'cache'}", *overrides)
    assert trained.result.status == "ok", trained.result.reason
    trained.folder.write_config(trained.result.config)
    write_record(trained.folder.result_file, trained.result)
    return trained


def photos(folder, classes=("cat", "dog", "=owl"), count=6, seed=0):
    """Noise of several sizes, in which each class has its own colour."""
    random = np.random.default_rng(seed)
    for name in classes:
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = random.integers(0, 160, (20 + number, 24, 3), np.uint8)
            pixels[..., "cd=".index(name[0])] += 90
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


@pytest.fixture(scope="session")
def pets(tmp_path_factory):
    """A trial on photos, whose data is gone. `val` holds a copy of its validation set."""
    root = tmp_path_factory.mktemp("pets")
    photos(root / "data/train"), photos(root / "data/val", count=3, seed=1)
    settings = ("dataset=folder", f"dataset.path={root / 'data'}", "dataset.size=12", "dataset.resize=16")
    model = ("model=cifar_resnet", "model.depth=8", "augment=crop_flip", "batch=4", "epochs=3")
    trained = finished(root / "trial", *settings, *model)
    trained.moved = (root / "data").rename(root / "moved")
    trained.val = trained.moved / "val"
    return trained


@pytest.fixture(scope="session")
def writer(tmp_path_factory):
    """A language model that has learned one sentence by heart."""
    root = tmp_path_factory.mktemp("writer")
    (root / "text.txt").write_text("the quick brown fox, " * 60)
    model = ("model=gpt", "model.layers=1", "model.width=32", "steps=80", "lr=0.01", "batch=8")
    return finished(root, "dataset=text", f"dataset.path={root / 'text.txt'}", "dataset.context=8", *model)
