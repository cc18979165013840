"""Keras trials beside PyTorch's: with real TensorFlow, from the environment that `make tensorflow` builds."""

import os
import signal
import subprocess
import sys
import venv

import numpy as np
import pytest
import torch

from runner.backends.keras.link import how_to_install
from runner.backends.keras.survey import survey
from runner.cli.main import main
from runner.config.composer import Composer
from runner.config.plan import Plan
from runner.config.protocol import read_protocol
from runner.errors import STOP_SIGNAL, RequestError
from runner.records.outputs import TrialFolder
from runner.records.result import flatten
from runner.sweep import preflight
from tests.config.test_recipes import shortened, stand_ins
from tests.support import (
    Trained,
    command,
    keras_server,
    mlflow_runs,
    small,
    spec_of,
    stored_results,
    sweep_folder,
)

# Here the two frameworks do the same arithmetic.
ALIKE = ("optimizer=sgd", "scheduler=constant", "log_every=1", "epochs=2")

slow = pytest.mark.slow


def own(name):
    return ("model=lenet", f"model._target_=tests.backends.keras.models.{name}")


class FallingRate:
    """A user's scheduler. Keras trials take no hooks, so this is how a test acts in mid-training."""

    SETTING = f"scheduler._target_={__name__}.FallingRate"

    def __init__(self, lr, total_steps, warmup_steps):
        self.lr, self.total_steps = lr, total_steps

    def __call__(self, step):
        if step == 6:
            self.at_step_6()
        return self.lr * (1 - step / self.total_steps)

    def at_step_6(self):
        pass


def assert_alike(found, expected, tolerance=1e-5):
    assert found.result.status == "ok", found.result.reason
    assert len(expected.series("train", "loss")) == expected.metrics.steps > 5
    for curve in (("train", "loss"), ("train", "lr"), ("val", "loss")):
        assert found.series(*curve) == pytest.approx(expected.series(*curve), abs=tolerance)
    same = {"steps", "timed_steps", "samples_seen", "train_samples", "val_samples"}
    assert found.metrics.model_dump(include=same) == expected.metrics.model_dump(include=same)
    assert found.result.applied.parameters == expected.result.applied.parameters


@slow
@pytest.mark.long
def test_one_sweep_trains_the_mlp_alike_in_both_frameworks(tmp_path, on_tensorflow):
    settings = small(*ALIKE, *on_tensorflow, "model.activation=sigmoid", "dataset.limit=1000")
    done = command(tmp_path, *settings, "framework=torch,keras")
    assert done.returncode == 0, done.stderr
    folders = [TrialFolder(sweep_folder(tmp_path) / number) for number in "01"]
    in_torch, found = (Trained(folder.read_result(), folder) for folder in folders)
    assert_alike(found, in_torch)
    assert folders[1].confusion_file.read_text() == folders[0].confusion_file.read_text()
    assert (folders[1].path / "checkpoint.weights.h5").stat().st_size > 4 * found.result.applied.parameters

    metrics = found.metrics
    assert metrics.timed_steps == metrics.steps - 4  # three at first, and the first short batch
    assert metrics.warmup_seconds + metrics.timed_seconds == pytest.approx(metrics.train_seconds)
    assert metrics.peak_memory_bytes > 3 * 4 * found.result.applied.parameters  # with gradient and momentum
    assert [set(result["environment"]["versions"]) for result in stored_results(tmp_path)] == [
        {"runner", "python", "torch", "torchvision"},
        {"runner", "python", "keras", "tensorflow"},
    ]
    assert ["1", "keras", "tensorflow"] in [line.split()[:3] for line in done.stdout.splitlines()]
    _, runs = mlflow_runs(tmp_path)
    assert [run.data.params.get("keras.backend") for run in runs] == [None, "tensorflow"]
    assert runs[1].data.metrics["val_loss"] == pytest.approx(in_torch.metrics.val_loss, abs=1e-4)


@slow
@pytest.mark.parametrize("name", ["tensorflow", "torch"])
def test_accumulation_augmentation_clipping_and_decay_are_pytorchs(train, in_keras, request, name):
    backend = request.getfixturevalue(f"on_{name}")
    settings = (*ALIKE, "model=simplecnn", "dataset.size=8", "augment=crop_flip", "dataset.holdout=0.1")
    settings += ("batch=24", "accumulation=3", "clip=0.2", "lr=0.1", "loss.label_smoothing=0.1")
    settings += ("optimizer.weight_decay=0.05", "decay=matrices", "engine=plain")
    found, expected = in_keras(*settings, *backend), train(*settings)
    assert_alike(found, expected)
    assert found.metrics.test_loss == pytest.approx(expected.metrics.test_loss, abs=1e-5)
    assert f" on {name} " in found.result.applied.framework
    assert any("nothing of TensorFlow" in each for each in found.result.warnings) == (name == "torch")


@slow
def test_adamw_follows_the_schedule_under_xla(train, in_keras, on_tensorflow):
    settings = (
        "model=lenet",
        "dataset.resize=24",
        "dataset.size=20",
        "augment=crop",
        "log_every=1",
        "steps=8",
    )
    # Keras adds its epsilon at another place.
    settings += ("optimizer.eps=1e-12", "optimizer.weight_decay=5", "optimizer.betas=[0.8,0.9]", "batch=50")
    assert_alike(in_keras(*settings, "compile=true", *on_tensorflow), train(*settings), 1e-4)


@slow
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", "bfloat16"), ("fp16", "float16")])
def test_half_precision_is_used_and_scaled_back(train, in_keras, precision, dtype, on_tensorflow):
    settings = (*ALIKE, "dataset.size=8", "lr=0.1", "clip=0.5", "optimizer.weight_decay=0.01")
    found = in_keras(*settings, f"precision={precision}", *on_tensorflow)
    assert_alike(found, train(*settings), 0.02)
    assert (found.result.applied.output_dtype, found.result.applied.loss_scaling) == (
        dtype,
        precision == "fp16",
    )


@slow
@pytest.mark.parametrize("library", ["tensorflow", "torch"])
def test_a_resumed_trial_goes_on_as_if_it_had_not_stopped(in_keras, on_tensorflow, monkeypatch, library):
    settings = ("model.dropout=0.3", "dataset.size=8", "epochs=3", "log_every=1")
    settings += tuple(on_tensorflow) if library == "tensorflow" else ()
    settings += ("scheduler=constant", FallingRate.SETTING)
    with monkeypatch.context() as patch:
        patch.setattr(FallingRate, "at_step_6", lambda _: signal.raise_signal(STOP_SIGNAL))
        stopped = in_keras(*settings)
    assert stopped.result.status == "interrupted"
    resumed, whole = in_keras(*settings, folder=stopped.folder), in_keras(*settings)
    assert 6 <= stopped.metrics.steps < whole.metrics.steps
    assert resumed.result.resumed_at_steps == [stopped.metrics.steps]
    assert resumed.series("train", "loss") == whole.series("train", "loss")
    assert resumed.metrics.val_loss == whole.metrics.val_loss


@slow
def test_an_own_model_may_end_in_a_softmax(in_keras, on_tensorflow):
    settings = (*ALIKE, *own("dense"), "dataset.size=16", *on_tensorflow)
    logits = in_keras(*settings)
    assert logits.result.learned
    assert_alike(in_keras(*settings, "+model.activation=softmax"), logits)


@slow
@pytest.mark.parametrize(
    ("target", "status", "words"),
    [
        (
            "tests.backends.keras.models.broken",
            "error",
            "division by zero (tests/backends/keras/models.py, line",
        ),
        ("tests.backends.keras.models.fatal", "killed", "The Keras worker was killed by SIGKILL"),
        ("tests.backends.keras.models.not_a_model", "unsupported", "returned object, and framework=keras"),
        ("tests.backends.keras.torch_models.linear", "unsupported", "framework=keras needs a _target_"),
    ],
)
def test_a_failing_model_is_explained(in_keras, target, status, words, on_tensorflow):
    result = in_keras("model=lenet", f"model._target_={target}", *on_tensorflow).result
    assert result.status == status
    assert words in result.reason


@slow
@pytest.mark.long
def test_resnet50_of_the_recipe_is_keras_own(tmp_path, in_keras, on_tensorflow):
    (spec,) = Plan(Composer(["recipe=metal_resnet50", "framework=keras", on_tensorflow[1]])).specs
    result = in_keras(spec=shortened(spec, tmp_path, stand_ins(spec.dataset, tmp_path))).result
    assert result.status == "ok", result.reason
    assert result.applied.trained_parameters == 23_739_492
    assert result.applied.std == pytest.approx([1 / 255] * 3, rel=1e-3)
    assert any("is not torchvision's" in each for each in result.warnings)


@slow
@pytest.mark.mps
@pytest.mark.skipif(sys.platform == "darwin", reason="on a Mac, TensorFlow may have the GPU")
@pytest.mark.parametrize("name", ["auto", "mps"])
def test_a_gpu_that_tensorflow_lacks_is_not_replaced_by_the_cpu(in_keras, name, on_tensorflow):
    result = in_keras(f"device={name}", *on_tensorflow).result
    assert (result.status, result.metrics.steps) == ("unsupported", None)
    assert "does not see it" in result.reason


@slow
@pytest.mark.parametrize(
    "gpu", [pytest.param("mps", marks=pytest.mark.mps), pytest.param("cuda", marks=pytest.mark.cuda)]
)
def test_keras_on_torch_trains_on_the_gpu(train, in_keras, gpu, on_torch):
    found = in_keras(*ALIKE, f"device={gpu}", *on_torch)
    assert_alike(found, train(*ALIKE), 1e-3)
    assert found.result.environment.device == gpu


@slow
def test_the_survey_names_the_versions_and_the_gpus(on_tensorflow):
    script = "import tensorflow as tf; print(tf.__version__, len(tf.config.list_physical_devices('GPU')))"
    settings = spec_of(*on_tensorflow).keras
    env = os.environ | {"KERAS_BACKEND": "tensorflow", "KERAS_TORCH_DEVICE": "cpu"}
    with keras_server.popen([settings.interpreter, "-c", script], env=env, stdout=subprocess.PIPE) as python:
        version, gpus = python.stdout.read().decode().split()[-2:]
    found = survey(settings)
    assert (found.versions["tensorflow"], len(found.gpus)) == (version, int(gpus))
    assert (found.advice is None) == bool(found.gpus)


@pytest.mark.parametrize(
    "setting",
    [
        *("activations=recompute", "memory_limit=1GB", "profile=true", "verify=true", "workers=2"),
        *(
            "processes=2",
            "shuffle=global",
            "model.freeze=true",
            "speedups.cuda_graph=true",
            "+optimizer.maximize=true",
        ),
        *("loss.weight=[1.0,2.0]", "loss._target_=torch.nn.NLLLoss", "optimizer._target_=torch.optim.Rprop"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(in_keras, setting):
    result = in_keras(setting).result
    assert result.status == "unsupported"
    assert f"cannot honour {setting.lstrip('+').partition('=')[0]}=" in result.reason


def test_a_model_that_keras_lacks_is_unsupported(in_keras):
    result = in_keras("model=resnet18").result
    assert result.status == "unsupported"
    assert "does not exist in Keras" in result.reason


def test_a_python_without_tensorflow_gets_what_to_install(tmp_path, in_keras):
    venv.create(tmp_path / "empty", symlinks=True)
    result = in_keras(f"keras.python={tmp_path / 'empty'}").result
    assert result.status == "unsupported"
    assert f"{tmp_path}/empty/bin/python has no tensorflow. {how_to_install('tensorflow')}" == result.reason
    assert "'tensorflow==2.18.*' tensorflow-metal==1.2.0" in how_to_install("tensorflow", "darwin")


def test_a_python_that_is_not_there_stops_the_sweep(tmp_path):
    setting = f"keras.python={tmp_path}/nowhere"
    preflight.check_names([spec_of(setting)])
    with pytest.raises(RequestError, match=r"There is no Python at .*nowhere\. Set keras\.python"):
        preflight.check_names([spec_of(setting, "framework=keras")])


def test_the_settings_name_the_backend_that_runs(monkeypatch):
    assert spec_of("keras.backend=tensorflow").keras.backend is None
    assert spec_of("framework=keras", "keras.python=tf").keras.backend == "tensorflow"
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    assert spec_of("framework=keras").keras.backend == "torch"
    assert spec_of("framework=keras", "keras.backend=tensorflow").keras.backend == "tensorflow"


@pytest.mark.parametrize("name", ["m1_sigmoid_mlp", "metal_resnet50"])
def test_either_framework_keeps_the_protocol_of_a_recipe_from_keras(name):
    composer = Composer([f"recipe={name}", "framework=torch,keras"])
    trials = [flatten(spec.as_config()) for spec in Plan(composer).specs]
    assert [trial["keras.backend"] for trial in trials] == [None, "tensorflow"]
    assert all(trial in read_protocol(composer).trials for trial in trials)


@slow
def test_a_pytorch_trial_loads_neither_extra(tmp_path):
    script = (
        "import sys, pathlib; from runner.trial import worker; from tests.support import small, spec_of; "
        "worker.train(sys.argv[1], spec_of(*small()).as_config()); "
        "print([name for name in sys.modules if name.startswith(tuple(sys.argv[2:]))])"
    )
    (tmp_path / "0").mkdir()
    words = ["keras", "executorch", "runner.tools.export", "runner.backends.keras"]
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "0", *words], text=True)
    assert "Done: " in printed
    assert printed.splitlines()[-1] == "[]"


def test_a_keras_model_need_not_be_installed_beside_runner():
    elsewhere = ("model=lenet", "model._target_=only_in_the_other_python.build")
    assert preflight.fetch_data([spec_of(*elsewhere, "framework=keras")], print) == []


def test_tune_refuses_keras(capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert main(["tune", "model=mlp", "framework=keras"]) == 2
    assert "Use framework=torch" in capsys.readouterr().err


@slow
def test_features_cannot_be_cropped_in_keras_either(in_keras, tmp_path, on_torch):
    np.savez(tmp_path / "data.npz", x=np.random.default_rng(0).normal(size=(40, 5)), y=np.arange(40) % 2)
    features = ("dataset=npz", f"dataset.path={tmp_path / 'data.npz'}", f"data_dir={tmp_path}", "batch=4")
    result = in_keras(*on_torch, *features, "augment=crop").result
    assert "are for images" in result.reason


@slow
def test_keras_shares_the_cores_and_saves_when_slurm_ends_its_job(in_keras, monkeypatch, on_torch, workers):
    def end_the_job(_):
        for pid in (workers[-1].pid, os.getpid()):
            os.kill(pid, signal.SIGTERM)

    monkeypatch.setattr(FallingRate, "at_step_6", end_the_job)
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    assert in_keras(*on_torch, "parallel=2", "steps=1").result.applied.threads == 3
    stopped = in_keras(*on_torch, "launcher=slurm", "epochs=3", "scheduler=constant", FallingRate.SETTING)
    assert (stopped.result.status, stopped.folder.resume_file.exists()) == ("interrupted", True)


def test_metrics_patience_and_the_best_weights_are_pytorchs(train, in_keras, on_torch):
    # The worst evaluation counts as the best, so that the best weights are not the last.
    settings = ("metrics=[f1,auroc]", "monitor=max:loss", "patience=1", "epochs=3", "dataset.holdout=0.1")
    settings += ("optimizer=sgd", "scheduler=constant")
    ours, theirs = train(*settings).result, in_keras(*settings, *on_torch)
    assert (theirs.result.best.steps, theirs.result.stopped_early) == (ours.best.steps, True)
    for part in ("val", "test"):
        assert theirs.result.scores[part] == pytest.approx(ours.scores[part], rel=1e-3)
        assert theirs.result.best.scores[part] == pytest.approx(ours.best.scores[part], rel=1e-3)
    assert (theirs.folder.path / "best.weights.h5").exists()
    assert "cannot honour ema=0.9" in in_keras("ema=0.9").result.reason
