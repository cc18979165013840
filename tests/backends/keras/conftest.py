import importlib.util
import itertools
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from runner.backends.keras import link
from runner.records.outputs import TrialFolder
from runner.trial.trial import Trial
from tests.support import ROOT, Trained, keras_server, require, small, spec_of

TENSORFLOW = Path(os.environ.get("RUNNER_KERAS_PYTHON") or ROOT / ".venv/tensorflow")


@pytest.fixture(autouse=True)
def _own_files(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
    monkeypatch.delenv("RUNNER_KERAS_PYTHON", raising=False)
    monkeypatch.chdir(ROOT)


@pytest.fixture
def workers(monkeypatch):
    """Makes Keras workers start as quick forks, and lists those that have started."""
    started = []

    def popen(*arguments, **options):
        started.append(keras_server.popen(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(link, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": popen}))
    return started


@pytest.fixture
def on_tensorflow(workers):
    """Overrides for real TensorFlow, in the environment that `make tensorflow` builds."""
    require(TENSORFLOW.exists(), "`make tensorflow`")
    return "keras.backend=tensorflow", f"keras.python={TENSORFLOW}"


@pytest.fixture
def on_torch(workers):
    require(importlib.util.find_spec("keras"), "the `keras` extra")
    return "keras.backend=torch", f"keras.python={sys.executable}"


@pytest.fixture
def in_keras(tmp_path):
    """Runs one small Keras trial from this process."""
    folders = (TrialFolder(tmp_path / "keras" / str(number)) for number in itertools.count())

    def run(*overrides, folder=None, spec=None):
        folder = folder or next(folders)
        folder.path.mkdir(parents=True, exist_ok=True)
        spec = spec or spec_of(*small("framework=keras", *overrides))
        return Trained(Trial(spec, folder).run(), folder)

    return run
