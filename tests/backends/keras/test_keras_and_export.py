"""Where Keras and export meet the other settings and commands."""

import os
import signal

import numpy as np
import psutil
import pytest
import torch

from runner.cli.main import main
from runner.sweep import preflight
from runner.tools.export.job import export_program
from tests.backends.keras.test_keras import ON_TORCH, _own_files, in_keras, keras_here  # noqa: F401
from tests.support import small, spec_of
from tests.tools.test_export import runtime


def arrays(folder, classes):
    random = np.random.default_rng(0)
    np.savez(folder / "data.npz", x=random.normal(size=(40, 5)), y=np.resize(classes, 40))
    return "dataset=npz", f"dataset.path={folder / 'data.npz'}", f"data_dir={folder}", "batch=4"


@runtime
@pytest.mark.parametrize(
    ("classes", "hidden", "words"),
    [("abcd", 8, "now has a, b, c, d"), ("abd", 8, "now has a, b, d"), ("abc", 9, "no longer fit")],
)
def test_a_trial_is_not_exported_with_other_classes_or_layers(train, tmp_path, classes, hidden, words):
    weights = train(*arrays(tmp_path, list("abc")), "model.hidden=8").folder.checkpoint_file
    spec = spec_of(*small(*arrays(tmp_path, list(classes)), f"model.hidden={hidden}"))
    export = export_program(spec, str(weights), tmp_path / "a.pte")
    assert (export.status, (tmp_path / "a.pte").exists()) == ("error", False)
    assert words in export.reason


def test_a_keras_model_need_not_be_installed_beside_runner():
    elsewhere = ("model=lenet", "model._target_=only_in_the_other_python.build")
    assert preflight.fetch_data([spec_of(*elsewhere, "framework=keras")], print) == []


def test_tune_refuses_keras(capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert main(["tune", "model=mlp", "framework=keras"]) == 2
    assert "Use framework=torch" in capsys.readouterr().err


@pytest.mark.slow
@keras_here
def test_features_cannot_be_cropped_in_keras_either(in_keras, tmp_path):  # noqa: F811
    result = in_keras(*ON_TORCH, *arrays(tmp_path, [0, 1]), "augment=crop").result
    assert "are for images" in result.reason


@pytest.mark.slow
@keras_here
def test_keras_shares_the_cores_and_saves_when_slurm_ends_its_job(in_keras, monkeypatch):  # noqa: F811
    def end_the_job(loop, moment):
        if loop.steps == 2:
            workers = [each for each in psutil.Process().children() if "keras_worker" in str(each.cmdline())]
            assert workers
            for pid in (*(worker.pid for worker in workers), os.getpid()):
                os.kill(pid, signal.SIGTERM)

    monkeypatch.setattr("runner.trial.loop.Loop._call_hooks", end_the_job)
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    assert in_keras(*ON_TORCH, "parallel=2", "steps=1").result.applied.threads == 3
    stopped = in_keras(*ON_TORCH, "launcher=slurm")
    assert (stopped.result.status, stopped.folder.resume_file.exists()) == ("interrupted", True)
