import shutil
import signal
from contextlib import chdir

import pytest

from runner.cli.main import main
from runner.tracking.store import open_client
from tests.support import stored


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """A command in this process, with its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # or `main` would keep pytest's

    def run(*arguments):
        capsys.readouterr()
        return main(arguments), "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """MLflow takes seconds to create a database, so tests copy this one."""
    with chdir(folder := tmp_path_factory.mktemp("empty")):
        open_client(None, print)
    return folder / "outputs/mlflow.db"


@pytest.fixture
def client(empty_database, run, tmp_path):
    """MLflow's own client on an empty outputs/mlflow.db."""
    shutil.copytree(empty_database.parent, tmp_path / "outputs", dirs_exist_ok=True)
    return open_client(None, print)


@pytest.fixture
def store_sweep(tmp_path):
    """Writes the files of a finished sweep, with a trial for each of two batch sizes."""

    def store_sweep(name="sweep", events=(), **fields):
        history = [*stored.training(), *events]
        trials = [stored.trial({"batch": batch}, 10.0 * batch, events=history) for batch in (8, 16)]
        folder = stored.store(tmp_path / "outputs" / name, trials, ["batch"])
        folder.write(folder.read().model_copy(update=fields))
        return folder

    return store_sweep
