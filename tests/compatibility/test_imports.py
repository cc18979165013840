"""What the first release offered still imports by the path that it had."""

import importlib
import inspect
import pickle
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from hydra.utils import get_object

from runner import old_paths
from runner.old_paths import current_target
from tests.support import ROOT, small, spec_of

RELEASED = yaml.safe_load(Path(__file__).with_name("released_names.yaml").read_text())
# These packages import an optional dependency, which takes seconds.
EXTRAS = {"runner.training.export.": "executorch", "runner.training.keras_worker.": "keras"}


@pytest.mark.parametrize(("target", "parameters"), RELEASED["targets"].items())
def test_a_released_target_resolves_and_takes_the_arguments_that_it_took(target, parameters):
    factory = get_object(target)
    assert factory is pkgutil.resolve_name(target) is get_object(current_target(target))
    assert current_target(target) == f"{factory.__module__}.{factory.__name__}"
    assert set(parameters) <= set(inspect.signature(factory).parameters)


def extra_of(path):
    return next((extra for package, extra in EXTRAS.items() if path.startswith(package)), None)


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, marks=[pytest.mark.slow] * bool(extra_of(path))) for path in RELEASED["modules"]],
)
def test_a_released_module_has_its_functions_and_classes(path, monkeypatch):
    """If this fails, add what you moved or renamed to the tables in runner/old_paths.py."""
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    if extra := extra_of(path):
        pytest.importorskip(extra)
    names = RELEASED["modules"][path]
    module = importlib.import_module(path)
    removed = old_paths._REMOVED.get(module.__name__.removeprefix("runner."), {})
    assert [name for name in names if name not in removed and not hasattr(module, name)] == []
    for name, successor in removed.items():
        assert callable(pkgutil.resolve_name(f"runner.{successor}"))
        with pytest.raises(ImportError, match=f"runner.{successor} does its work now"):
            exec(f"from {path} import {name}")


def test_a_model_pickled_whole_by_the_release_loads_as_todays_class():
    from runner.models.gpt import GPT

    assert pickle.loads(b"crunner.training.models.gpt\nGPT\n.") is GPT


def test_set_up_still_builds_a_trials_parts():
    from runner.training.devices import select
    from runner.training.setup import Setup, set_up

    spec = spec_of(*small())
    setup = set_up(spec, select(spec))
    assert isinstance(setup, Setup)
    assert isinstance(setup.model, torch.nn.Module)
    assert all(hasattr(setup, name) for name in ("device", "data", "engine", "schedule"))


def test_an_old_package_leaves_the_new_one_as_it_is():
    import runner.datasets.pictures

    import runner.data.sources

    assert runner.datasets.pictures is importlib.import_module("runner.data.sources.image_file")
    assert not hasattr(runner.data.sources, "pictures")


@pytest.mark.parametrize(
    "statement",
    [
        "import runner.training.nothing",
        "from runner.datasets import nothing",
        "from runner.cli.train import nothing",
    ],
)
def test_what_never_existed_is_an_import_error(statement):
    with pytest.raises(ImportError, match="nothing"):
        exec(statement)


def test_the_records_are_attributes_of_the_package_and_need_no_torch():
    check = "import runner, sys; print(runner.result.Result.__name__, 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", check], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "Result False\n", done.stderr
