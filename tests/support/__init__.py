"""Two ways to run the product: a trial in this process, which is quick, or the real command."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import psutil
import pytest
import torch

from runner.config.composer import Composer
from runner.records.outputs import TrialFolder
from runner.records.result import Result
from runner.trial.trial import Trial
from tests.support import preloaded

ROOT = Path(__file__).parents[2]
SMALL = ("model=mlp", "device=cpu", "epochs=1", "dataset.limit=200", "dataset.val_limit=100")


def small(*overrides):
    return list({override.partition("=")[0]: override for override in (*SMALL, *overrides)}.values())


def planted(name):
    """Overrides that choose a model of tests/support/planted_models.py."""
    return ("model=lenet", f"model._target_=tests.support.planted_models.{name}")


def spec_of(*overrides):
    composer = Composer(overrides)
    return composer.spec(composer.overrides)


@dataclass
class Trained:
    result: Result
    folder: TrialFolder

    @property
    def metrics(self):
        return self.result.metrics

    @property
    def weights(self):
        assert self.result.status == "ok", self.result.reason
        return torch.load(self.folder.checkpoint_file, weights_only=True)

    @property
    def norms(self):
        events = self.folder.read_history()
        return {e.step: e.values["gradient_norm"] for e in events if "gradient_norm" in e.values}

    def series(self, kind, name):
        return [event.values[name] for event in self.folder.read_events()[0] if event.kind == kind]


def train_here(path, *overrides):
    folder = TrialFolder(path)
    path.mkdir(parents=True)
    return Trained(Trial(spec_of(*small(*overrides)), folder).run(), folder)


def own_temp():
    """Sweeps notice one another through the temporary folder, and tests run side by side."""
    temp = Path(tempfile.gettempdir(), f"runner-tests-{os.getpid()}")
    temp.mkdir(exist_ok=True)
    return temp


def start(folder, *arguments, env=None, under=(), fresh=False):
    """The command, started in `folder`. `under` is a program that runs it, with its arguments.

    It is forked from a process that has its imports done. Pass `fresh=True` for a new interpreter, which
    costs 15 seconds more, where the test is about start-up, imports or the memory of the process.
    """
    fresh = fresh or under or sys.platform != "linux" or any(name.startswith("PYTHON") for name in env or ())
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    env = os.environ | {"PYTHONPATH": paths, "COLUMNS": "80", "TMPDIR": str(own_temp())} | (env or {})
    if not fresh:
        return preloaded.start(arguments, folder, env)
    return subprocess.Popen(
        [*under, sys.executable, "-m", "runner", *arguments],
        cwd=folder,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def require(is_there, what):
    """Skip a test that lacks a tool. CI installs every tool, so there the test fails instead."""
    if not is_there:
        (pytest.fail if os.environ.get("RUNNER_CI") else pytest.skip)(f"needs {what}")


def command(folder, *arguments, **options):
    with start(folder, *arguments, **options) as process:
        try:
            stdout, stderr = process.communicate(timeout=900)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def sweep_folder(folder):
    (file,) = folder.glob("outputs/*/sweep.json")
    return file.parent


def stored_results(folder):
    """Each result.json of the one sweep under `folder`, read as strict JSON."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    files = sorted(sweep_folder(folder).glob("*/result.json"), key=lambda file: int(file.parent.name))
    return [json.loads(file.read_text(), parse_constant=refuse) for file in files]


def mlflow_runs(folder):
    """The real client on the store under `folder`, and its runs in the order of their trials."""
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{quote(str(folder / 'outputs/mlflow.db'))}")
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    return client, sorted(runs, key=lambda run: int(run.data.tags["trial"]))
