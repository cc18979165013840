"""A trial that is stopped and resumed ends exactly as one that was never stopped."""

import functools
import os
from pathlib import Path

import pytest
import torch

from runner.errors import STOP_SIGNAL
from runner.records.outputs import TrialFolder
from runner.trial import stopwatch
from runner.trial.trial import Trial
from tests.support import Trained, faulty, planted, small, spec_of
from tests.support.custom import use
from tests.support.pictures import make_folder, settings
from tests.support.tasks import TAGGING

# Epochs of 7 steps, the last of them short.
LENGTH = ("epochs=3", "batch=16", "dataset.limit=100", "dataset.val_limit=20")
BASE = (*planted("convnet"), *LENGTH)
TINY_GPT = ("model.layers=1", "model.width=8", "model.heads=2", "model.dropout=0.2", "dataset.context=8")
LINEAR = (*use("dataset", "points"), *use("model", "linear"), "batch=4")
CASES = {
    "default": (),
    "plain": ("engine=plain", "workers=0", "augment=crop_flip"),
    "accumulated": ("batch=8", "accumulation=2", "augment=crop_flip", "clip=0.5", "scheduler=one_cycle"),
    "global_shuffle": ("shuffle=global", "optimizer=sgd"),
    "fp16": ("precision=fp16",),
    "batch_norm": (*faulty.model("awkward"), "precision=bf16"),
    "python_draws": planted("draws_on_the_host"),
    "plateau": ("scheduler=plateau", "scheduler.patience=0", "++scheduler.threshold=0.9", "eval_every=2"),
    "torch_scheduler": use("scheduler", "torch.optim.lr_scheduler.ExponentialLR", "gamma=0.9", "unit=steps"),
    "numpy_rate": use("scheduler", "numpy_cosine", "unit=steps"),
    "trained_loss": use("loss", "Tempered"),
    "lbfgs": ("optimizer=lbfgs", "++optimizer.max_iter=2"),
    "spilled": ("activations=both", "offload.optimizer_state=true"),
    "own_task": (*TAGGING, "batch=4", "dataset.limit=21", "epochs=3"),
    "layer_decay": (*LINEAR, *use("optimizer", "tests.optim.test_protocols.decayed"), "scheduler=plateau"),
    **{
        f"buffer_{how}": (*LINEAR, *use("model", "tests.models.test_as_built.Centres", f"how={how}"))
        for how in ("none", "empty", "unsaved", "undeclared")
    },
    "text": ("model=gpt", "dataset=text", "dataset.path=text.txt", *TINY_GPT),
}


class StopAt:
    after = None

    def step(self, trial):
        if trial.steps == self.after:
            os.kill(os.getpid(), STOP_SIGNAL)


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    monkeypatch.setattr(stopwatch, "WINDOW_SECONDS", 0)  # so that a trial stops at the very step
    monkeypatch.chdir(tmp_path)
    compose = functools.cache(spec_of)

    def attempt(name, *overrides, stop=None):
        folder = TrialFolder(tmp_path / name / "0")
        folder.path.mkdir(parents=True, exist_ok=True)
        monkeypatch.setattr(StopAt, "after", stop)
        spec = compose(*small(*overrides, f"+hooks.stop._target_={__name__}.StopAt"))
        return Trained(Trial(spec, folder).run(), folder)

    return attempt


def losses(trained):
    return [
        (event.kind, event.step, event.values["loss"])
        for event in trained.folder.read_history()
        if "loss" in event.values
    ]


def assert_same(resumed, whole):
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
    assert losses(resumed) == losses(whole)
    for name in ("steps", "samples_seen", "train_loss", "val_loss", "best_val_loss", "first_gradient_norm"):
        assert getattr(resumed.metrics, name) == getattr(whole.metrics, name), name


@pytest.mark.parametrize("case", CASES)
def test_bit_for_bit_from_the_middle_and_the_end_of_an_epoch(attempt, tmp_path, case):
    (tmp_path / "text.txt").write_text("To be, or not to be, that is the question. " * 40)
    own_model = any(override.startswith(("model=", "~model")) for override in CASES[case])
    overrides = (*(LENGTH if own_model else BASE), *CASES[case])
    whole = attempt("whole", *overrides)
    for stop in (3, 6, 14):
        assert attempt("broken", *overrides, stop=stop).result.status == "interrupted"
    resumed = attempt("broken", *overrides)
    assert resumed.result.resumed_at_steps == [3, 6, 14]
    assert_same(resumed, whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "overrides"),
    [
        ("schedulefree", use("optimizer", "schedulefree.AdamWScheduleFree")),
        ("timm", use("scheduler", "timm.scheduler.PlateauLRScheduler", "patience_t=0", "threshold=0.9")),
    ],
)
def test_other_libraries_optimizers_and_schedulers(attempt, library, overrides):
    pytest.importorskip(library)
    overrides = (*LINEAR, "epochs=4", *overrides)
    for stop in (3, 12):
        attempt("broken", *overrides, stop=stop)
    resumed = attempt("broken", *overrides)
    assert resumed.result.resumed_at_steps == [3, 12]
    assert_same(resumed, attempt("whole", *overrides))


def test_on_each_device(attempt, device):
    overrides = (*BASE, f"device={device}", "augment=crop_flip")
    whole = attempt("whole", *overrides)
    attempt("broken", *overrides, stop=10)
    resumed = attempt("broken", *overrides)
    assert resumed.result.resumed_at_steps == [10]
    assert resumed.result.applied.speedups == whole.result.applied.speedups
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_resuming_on_a_short_batch_still_compiles(attempt):
    overrides = (*BASE, "compile=true")
    attempt("broken", *overrides, stop=6)
    resumed = attempt("broken", *overrides)
    assert resumed.result.applied.speedups["compile"]
    assert_same(resumed, attempt("whole", *overrides))


def test_steps_after_the_last_checkpoint_are_repeated_and_counted_once(attempt):
    broken = attempt("broken", *BASE, stop=5).folder
    earlier = broken.resume_file.read_bytes()
    attempt("broken", *BASE, stop=12)
    broken.resume_file.write_bytes(earlier)
    with broken.metrics_file.open("a") as metrics_log:
        metrics_log.write('{"kind": "tra')
    assert_same(attempt("broken", *BASE), attempt("whole", *BASE))


@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.999])
def test_a_cut_off_checkpoint_means_a_fresh_start_and_a_warning(attempt, kept):
    file = attempt("broken", *BASE, stop=5).folder.resume_file
    os.truncate(file, int(kept * file.stat().st_size))
    resumed = attempt("broken", *BASE)
    assert any("resume.pt was cut off" in warning for warning in resumed.result.warnings)
    assert_same(resumed, attempt("whole", *BASE))


def test_a_checkpoint_runs_no_code(attempt, tmp_path):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"format": 1, "model": Makes()}, attempt("broken", *BASE, stop=5).folder.resume_file)
    assert attempt("broken", *BASE).result.resumed_at_steps == []
    assert not (tmp_path / "made").exists()


def test_a_model_that_has_changed_starts_afresh(attempt):
    attempt("broken", "model.hidden=[8]", stop=2)
    result = attempt("broken", "model.hidden=[9]").result
    assert (result.status, result.resumed_at_steps) == ("ok", [])
    assert any("model has changed" in warning for warning in result.warnings)


@pytest.mark.parametrize("change", ["none", "deleted", "renamed"])
def test_data_that_has_changed_starts_afresh(attempt, tmp_path, change):
    file = make_folder(tmp_path / "pets", count=10) / "cat/0.png"
    overrides = (*settings("folder", tmp_path / "pets"), "batch=4")
    attempt("broken", *overrides, stop=2)
    if change != "none":
        file.unlink() if change == "deleted" else file.rename(file.with_name("z.png"))
    result = attempt("broken", *overrides).result
    assert result.resumed_at_steps == [2] * (change == "none")
    assert any("data has changed" in warning for warning in result.warnings) == (change != "none")


class Keeps:
    def step(self, trial):
        pass

    def state_dict(self):
        return {"where": Path()}

    def load_state_dict(self, state):
        pass


def test_a_state_that_would_not_load_is_named_as_it_is_saved(attempt):
    result = attempt("broken", "+hooks.keeps={_target_:tests.trial.test_resume.Keeps}", stop=2).result
    assert any("cannot be resumed" in warning and "PosixPath" in warning for warning in result.warnings)
