"""Keras trials beside PyTorch's: with real TensorFlow, from the environment that `make tensorflow` builds."""

import importlib.util
import itertools
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from runner.backends.keras.link import how_to_install
from runner.backends.keras.survey import survey
from runner.backends.keras.trial import KerasTrial
from runner.config.composer import Composer
from runner.config.plan import Plan
from runner.config.protocol import read_protocol
from runner.errors import RequestError
from runner.records.outputs import TrialFolder
from runner.records.result import flatten
from runner.spec.framework import KerasSpec
from runner.sweep import preflight
from tests.config.test_recipes import shortened, stand_ins
from tests.support import ROOT, Trained, command, mlflow_runs, small, spec_of, stored_results, sweep_folder

TENSORFLOW = Path(os.environ.get("RUNNER_KERAS_PYTHON") or ROOT / ".venv/tensorflow")
ON_TENSORFLOW = ("keras.backend=tensorflow", f"keras.python={TENSORFLOW}")
ON_TORCH = ("keras.backend=torch", f"keras.python={sys.executable}")
# Here the two frameworks do the same arithmetic.
ALIKE = ("optimizer=sgd", "scheduler=constant", "log_every=1", "epochs=2")

slow = pytest.mark.slow
tensorflow = pytest.mark.skipif(not TENSORFLOW.exists(), reason="needs `make tensorflow`")
keras_here = pytest.mark.skipif(not importlib.util.find_spec("keras"), reason="needs the `keras` extra")
backends = pytest.mark.parametrize(
    "backend",
    [
        pytest.param(ON_TENSORFLOW, marks=tensorflow, id="tensorflow"),
        pytest.param(ON_TORCH, marks=keras_here, id="torch"),
    ],
)


@pytest.fixture(autouse=True)
def _own_files(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
    monkeypatch.delenv("RUNNER_KERAS_PYTHON", raising=False)
    monkeypatch.chdir(ROOT)


@pytest.fixture
def in_keras(tmp_path):
    folders = (TrialFolder(tmp_path / "keras" / str(number)) for number in itertools.count())

    def run(*overrides, folder=None, kind=KerasTrial):
        folder = folder or next(folders)
        folder.path.mkdir(parents=True, exist_ok=True)
        return Trained(kind(spec_of(*small("framework=keras", *overrides)), folder).run(), folder)

    return run


def own(name):
    return ("model=lenet", f"model._target_=tests.support.keras_models.{name}")


def assert_alike(found, expected, tolerance=1e-5):
    assert found.result.status == "ok", found.result.reason
    assert len(expected.series("train", "loss")) == expected.metrics.steps > 5
    for curve in (("train", "loss"), ("train", "lr"), ("val", "loss")):
        assert found.series(*curve) == pytest.approx(expected.series(*curve), abs=tolerance)
    same = {"steps", "timed_steps", "samples_seen", "train_samples", "val_samples"}
    assert found.metrics.model_dump(include=same) == expected.metrics.model_dump(include=same)
    assert found.result.applied.parameters == expected.result.applied.parameters


@slow
@tensorflow
def test_one_sweep_trains_the_mlp_alike_in_both_frameworks(tmp_path):
    settings = small(*ALIKE, *ON_TENSORFLOW, "model.activation=sigmoid", "dataset.limit=1000")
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
@backends
def test_accumulation_augmentation_clipping_and_decay_are_pytorchs(train, in_keras, backend):
    settings = (*ALIKE, "model=simplecnn", "dataset.size=8", "augment=crop_flip", "dataset.holdout=0.1")
    settings += ("batch=24", "accumulation=3", "clip=0.2", "lr=0.1", "loss.label_smoothing=0.1")
    settings += ("optimizer.weight_decay=0.05", "decay=matrices", "engine=plain")
    found, expected = in_keras(*settings, *backend), train(*settings)
    assert_alike(found, expected)
    assert found.metrics.test_loss == pytest.approx(expected.metrics.test_loss, abs=1e-5)
    name = backend[0].partition("=")[2]
    assert f" on {name} " in found.result.applied.framework
    assert any("nothing of TensorFlow" in each for each in found.result.warnings) == (name == "torch")


@slow
@tensorflow
def test_adamw_follows_the_schedule_under_xla(train, in_keras):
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
    assert_alike(in_keras(*settings, "compile=true", *ON_TENSORFLOW), train(*settings), 1e-4)


@slow
@tensorflow
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", "bfloat16"), ("fp16", "float16")])
def test_half_precision_is_used_and_scaled_back(train, in_keras, precision, dtype):
    settings = (*ALIKE, "dataset.size=8", "lr=0.1", "clip=0.5", "optimizer.weight_decay=0.01")
    found = in_keras(*settings, f"precision={precision}", *ON_TENSORFLOW)
    assert_alike(found, train(*settings), 0.02)
    assert (found.result.applied.output_dtype, found.result.applied.loss_scaling) == (
        dtype,
        precision == "fp16",
    )


@slow
@tensorflow
def test_a_resumed_trial_goes_on_as_if_it_had_not_stopped(in_keras):
    class Stopping(KerasTrial):
        def _save_if_due(self, loop):
            self._must_stop = loop.steps >= 6
            super()._save_if_due(loop)

    settings = ("model.dropout=0.3", "dataset.size=8", "epochs=3", "log_every=1", *ON_TENSORFLOW)
    stopped = in_keras(*settings, kind=Stopping)
    assert stopped.result.status == "interrupted"
    resumed, whole = in_keras(*settings, folder=stopped.folder), in_keras(*settings)
    assert resumed.result.resumed_at_steps == [stopped.metrics.steps]
    assert resumed.series("train", "loss") == whole.series("train", "loss")
    assert resumed.metrics.val_loss == whole.metrics.val_loss


@slow
@tensorflow
def test_an_own_model_may_end_in_a_softmax(in_keras):
    settings = (*ALIKE, *own("dense"), "dataset.size=16", *ON_TENSORFLOW)
    logits = in_keras(*settings)
    assert logits.result.learned
    assert_alike(in_keras(*settings, "+model.activation=softmax"), logits)


@slow
@tensorflow
@pytest.mark.parametrize(
    ("target", "status", "words"),
    [
        (
            "tests.support.keras_models.broken",
            "error",
            "division by zero (tests/support/keras_models.py, line",
        ),
        ("tests.support.keras_models.fatal", "killed", "The Keras worker was killed by SIGKILL"),
        ("tests.support.exportable.ConvNet", "unsupported", "needs a _target_ that returns a keras.Model"),
    ],
)
def test_a_failing_model_is_explained(in_keras, target, status, words):
    result = in_keras("model=lenet", f"model._target_={target}", *ON_TENSORFLOW).result
    assert result.status == status
    assert words in result.reason


@slow
@tensorflow
def test_resnet50_of_the_recipe_is_keras_own(tmp_path):
    (spec,) = Plan(Composer(["recipe=metal_resnet50", "framework=keras", ON_TENSORFLOW[1]])).specs
    result = KerasTrial(
        shortened(spec, tmp_path, stand_ins(spec.dataset, tmp_path)), TrialFolder(tmp_path)
    ).run()
    assert result.status == "ok", result.reason
    assert result.applied.trained_parameters == 23_739_492
    assert result.applied.std == pytest.approx([1 / 255] * 3, rel=1e-3)
    assert any("is not torchvision's" in each for each in result.warnings)


@slow
@tensorflow
@pytest.mark.mps
@pytest.mark.skipif(sys.platform == "darwin", reason="on a Mac, TensorFlow may have the GPU")
@pytest.mark.parametrize("name", ["auto", "mps"])
def test_a_gpu_that_tensorflow_lacks_is_not_replaced_by_the_cpu(in_keras, name):
    result = in_keras(f"device={name}", *ON_TENSORFLOW).result
    assert (result.status, result.metrics.steps) == ("unsupported", None)
    assert "does not see it" in result.reason


@slow
@keras_here
@pytest.mark.parametrize(
    "gpu", [pytest.param("mps", marks=pytest.mark.mps), pytest.param("cuda", marks=pytest.mark.cuda)]
)
def test_keras_on_torch_trains_on_the_gpu(train, in_keras, gpu):
    found = in_keras(*ALIKE, f"device={gpu}", *ON_TORCH)
    assert_alike(found, train(*ALIKE), 1e-3)
    assert found.result.environment.device == gpu


@slow
@tensorflow
def test_the_survey_names_the_versions_and_the_gpus():
    script = "import tensorflow as tf; print(tf.__version__, len(tf.config.list_physical_devices('GPU')))"
    settings = KerasSpec(python=str(TENSORFLOW))
    version, gpus = subprocess.check_output([settings.interpreter, "-c", script], text=True).split()[-2:]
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
    words = ["keras", "executorch", "runner.tools.export", "runner.trial.keras"]
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "0", *words], text=True)
    assert "Done: " in printed
    assert printed.splitlines()[-1] == "[]"
