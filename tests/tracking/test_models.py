"""`tracking.log_model=true`, through MLflow's own loader, registry and scoring server."""

import base64
import importlib.metadata
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import chdir, suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import mlflow
import numpy as np
import pandas as pd
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from PIL import Image

import runner
from runner.records.files import write_record
from runner.records.outputs import SweepFolder
from runner.records.result import Sweep
from runner.sweep import recovery
from runner.tracking.locations import sqlite_uri
from runner.tracking.removal import remove_runs
from tests.support import command, mlflow_runs, small, spec_of, train_here, wait_until
from tests.support.servers import HOST, free_port

pytestmark = pytest.mark.slow

OWN_MODEL = """
from torch import nn
from served_parts.layers import hidden

def net(in_features, num_classes):
    return nn.Sequential(nn.Flatten(), hidden(in_features), nn.Linear(8, num_classes))
"""
OWN_LAYERS = """
import scipy.constants
from torch import nn

def hidden(size):
    return nn.Sequential(nn.Linear(size, 8), nn.LeakyReLU(scipy.constants.centi))
"""
TABLE = ("dataset=table", "dataset.path=houses.csv")
TRIALS = {
    "classification": ("model=lenet", "model._target_=served_net.net", "dataset=folder", "dataset.path=pets"),
    "regression": (*TABLE, "dataset.target=price", "dataset.ignore=[sold,let]", "patience=1"),
    "multilabel": (*TABLE, "dataset.target=[sold,let]", "dataset.ignore=price", "task=multilabel"),
    "segmentation": ("model=unet", "dataset=masks", "dataset.path=shapes"),
    "language_model": (
        "model=gpt",
        "model.layers=1",
        "dataset=text",
        "dataset.path=text.txt",
        "dataset.context=8",
    ),
    "arrays": ("dataset=npz", "dataset.path=points.npz"),
    "broken": (),
}


def write_data():
    rng = np.random.default_rng(0)
    for number in range(24):
        pixels = rng.integers(0, 128, (16, 16, 3), np.uint8) + np.uint8(127 * (number % 2))
        images = {f"pets/{['cat', 'dog'][number % 2]}": pixels, "shapes/images": pixels}
        for folder, values in (images | {"shapes/masks": (pixels[..., 0] % 2)}).items():
            Path(folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(f"{folder}/{number}.png")
    rooms = rng.integers(1, 9, 80)
    columns = {
        "rooms": rooms,
        "area": np.where(np.arange(80) % 9 == 1, np.nan, rng.normal(90, 20, 80).round(1)),
        "town": rng.choice(["Ely", "Rye", None], 80),
        "built": pd.Timestamp("2001-01-01") + pd.to_timedelta(rng.integers(0, 5000, 80), "D"),
        "sold": rng.integers(0, 2, 80),
        "let": rng.integers(0, 2, 80),
        "price": 1000.5 * rooms + rng.normal(0, 900, 80),
    }
    pd.DataFrame(columns).to_csv("houses.csv", index=False)
    np.savez("points.npz", x=rng.normal(size=(60, 5)).astype("float32"), y=np.arange(60) % 3)
    Path("text.txt").write_text(" ".join(rng.choice(["to", "be", "or", "not"], 400)))
    Path("served_net.py").write_text(OWN_MODEL)
    Path("served_parts").mkdir()
    Path("served_parts/layers.py").write_text(OWN_LAYERS)


@pytest.fixture(scope="module")
def logged(tmp_path_factory, empty_database):
    """A project whose models are logged and which has since moved, and what the mirror had to say."""
    project = tmp_path_factory.mktemp("logged") / "project"
    shutil.copytree(empty_database.parent, project / "outputs")
    with chdir(project), pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(project)
        write_data()
        folder = SweepFolder.create(Path("outputs/sweep"))
        sweep = Sweep(name="sweep", arguments=[], started=0, keys=[], trials=None, experiment="runner")
        folder.write(sweep)
        for number, settings in enumerate(TRIALS.values()):
            settings = (*settings, "tracking.log_model=true")
            trained = train_here(folder.trial(number).path, *settings)
            assert trained.result.status == "ok", trained.result.reason
            trained.folder.write_config(spec_of(*small(*settings)).as_config())
            write_record(trained.folder.result_file, trained.result)
        trained.folder.checkpoint_file.write_text("cut off")
        mirror = recovery.sync(folder, None)
        mirror.log_models()
        patch.setenv("MLFLOW_TRACKING_URI", sqlite_uri(project / "outputs/mlflow.db"))
        version = mlflow.register_model(model_uri(project, "classification"), "pets")
    with chdir(project := project.rename(project.with_name("moved"))):
        recovery.sync(SweepFolder.find("sweep"), None)
    return project, mirror.remarks(), f"models:/pets/{version.version}"


@pytest.fixture
def project(logged, monkeypatch):
    monkeypatch.chdir(logged[0])
    monkeypatch.setattr(sys, "path", [*sys.path])  # MLflow adds each model's code.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", sqlite_uri(logged[0] / "outputs/mlflow.db"))
    yield logged[0]
    forget_own_modules()


def model_uri(project, name):
    return mlflow_runs(project)[1][list(TRIALS).index(name)].data.tags["model_uri"]


def forget_own_modules():
    for name in [name for name in sys.modules if name.startswith("served_")]:
        del sys.modules[name]


def pictures():
    files = sorted(Path("pets").glob("*/1?.png"))
    return files, pd.DataFrame({"image": [file.read_bytes() for file in files]})


@pytest.mark.parametrize("name", list(TRIALS)[:-1])
def test_the_loaded_model_answers_as_the_trial_does_and_takes_its_own_example(project, name):
    params = {}
    if name in ("classification", "segmentation"):
        ours, theirs = pictures()
    elif name == "language_model":
        ours, params = ["to be", "not"], {"length": 12, "seed": 3}
        theirs = pd.DataFrame({"prompt": ours})
    elif name == "arrays":
        ours = theirs = np.load("points.npz")["x"]
    else:
        ours, theirs = "houses.csv", pd.read_csv("houses.csv").iloc[:, ::-1]
    forget_own_modules()
    expected = runner.load(f"outputs/sweep/{list(TRIALS).index(name)}").predict(ours, **params)
    forget_own_modules()
    model = mlflow.pyfunc.load_model(model_uri(project, name))
    pd.testing.assert_frame_equal(model.predict(theirs, params or None), expected.drop(columns="input"))
    example = model.predict(model.input_example)
    assert (len(example), list(example)) == (1, model.metadata.signature.outputs.input_names())


def test_a_model_that_cannot_be_logged_costs_no_result_and_no_other_model(project, logged):
    (remark,) = logged[1]
    assert "No model was logged for trial 6" in remark
    client, runs = mlflow_runs(project)
    assert [run.info.status for run in runs] == ["FINISHED"] * 7
    models = client.search_logged_models([runs[0].info.experiment_id])
    assert sorted(model.source_run_id for model in models) == sorted(run.info.run_id for run in runs[:6])
    (regression,) = (model for model in models if model.source_run_id == runs[1].info.run_id)
    best = SweepFolder.find("sweep").trial(1).read_result().best.scores["val"]["rmse"]
    assert {m.key: m.value for m in regression.metrics}["best/val_rmse"] == pytest.approx(best, rel=1e-4)


def test_a_model_is_logged_once_and_a_registered_one_outlives_its_sweep(project, logged, tmp_path):
    os.chdir(copy := shutil.copytree(project, tmp_path / "copy"))
    shutil.rmtree("outputs/sweep/6")
    mirror = recovery.sync(folder := SweepFolder.find("sweep"), None)
    mirror.log_models()
    assert (mirror.problem, len(list(copy.glob("outputs/artifacts/models/*/*/MLmodel")))) == (None, 6)
    assert remove_runs(folder.read(), None) == 7
    (kept,) = copy.glob("outputs/artifacts/models/*/*/MLmodel")
    assert f"models:/{kept.parents[1].name}" == model_uri(project, "classification")


def post(url, body):
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    return json.load(build_opener(ProxyHandler({})).open(request))


@pytest.mark.long
def test_the_registered_model_is_served_away_from_its_project(project, logged, tmp_path):
    files, frame = pictures()
    rows = [{"image": base64.b64encode(content).decode()} for content in frame["image"]]
    url = f"http://{HOST}:{(port := free_port())}/invocations"
    serve = ["models", "serve", "-m", logged[2], "--env-manager=local", f"--host={HOST}", f"--port={port}"]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    env.pop("PYTHONPATH", None)
    answers = []

    def answered():
        assert server.poll() is None
        with suppress(OSError):
            answers.extend(post(url, {"dataframe_records": rows})["predictions"])
        return answers

    with subprocess.Popen(
        [sys.executable, "-m", "mlflow", *serve], cwd=tmp_path, env=env, process_group=0
    ) as server:
        try:
            wait_until(answered, 200)
            with pytest.raises(HTTPError) as refusal:
                post(url, {"dataframe_records": [{"image": base64.b64encode(b"no image").decode()}]})
            assert (refusal.value.code, b"row 0" in refusal.value.read()) == (400, True)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
    assert (
        command(project, "predict", "outputs/sweep/0", "pets", "--out", str(tmp_path / "a.csv")).returncode
        == 0
    )
    expected = pd.read_csv(tmp_path / "a.csv", index_col="input").loc[list(map(str, files))]
    assert [answer["prediction"] for answer in answers] == list(expected["prediction"])
    assert [answer["probability"] for answer in answers] == pytest.approx(
        list(expected["probability"]), rel=1e-5
    )


def needed_by(requirements):
    """All that pip would install for these."""
    found, waiting = set(), [Requirement(line) for line in requirements]
    while waiting:
        if (name := canonicalize_name(waiting.pop().name)) not in found:
            found.add(name)
            with suppress(importlib.metadata.PackageNotFoundError):
                needs = map(Requirement, importlib.metadata.requires(name) or ())
                waiting += [need for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return found


LOAD_WITHOUT = """
import sys
hidden, *folders = sys.argv[1:]
sys.modules.update(dict.fromkeys(set(hidden.split()) - set(sys.modules)))
import mlflow.pyfunc
model = mlflow.pyfunc.load_model(folders[0])
print(len(model.predict(model.input_example)), sys.modules["runner"].__file__)
"""


@pytest.mark.parametrize(
    "name", ["classification", *(pytest.param(name, marks=pytest.mark.long) for name in list(TRIALS)[1:-1])]
)
def test_the_requirements_are_enough_and_runner_is_not_among_them(project, tmp_path, name):
    folder = Path(mlflow.artifacts.download_artifacts(model_uri(project, name), dst_path=str(tmp_path / "m")))
    requirements = (folder / "requirements.txt").read_text().split()
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+", line) for line in requirements)
    allowed = needed_by(requirements)
    assert "runner" not in allowed
    assert not list(folder.rglob("*.pkl"))
    own = {"served_net.py", "served_parts"} if name == "classification" else set()
    assert {path.name for path in (folder / "code").iterdir()} == {"runner", *own}
    hidden = [
        module
        for module, packages in importlib.metadata.packages_distributions().items()
        if module != "runner" and not allowed & set(map(canonicalize_name, packages))
    ]
    assert "pytest" in hidden
    program = [sys.executable, "-I", "-c", LOAD_WITHOUT, " ".join(hidden), folder]
    done = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == ["1", str(folder / "code/runner/__init__.py")], done.stderr
