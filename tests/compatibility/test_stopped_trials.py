"""Trials that the first release stopped, with its users' YAML, imports and hooks, go on as they did there.

That commit's code wrote tests/fixtures/format-1-stopped, which is never rewritten.
"""

import json
import shutil
import sys
from contextlib import closing
from importlib.util import find_spec

import pytest
import yaml

from runner.config.stored import stored_spec
from runner.records.outputs import TrialFolder
from runner.sweep.children import Children
from runner.sweep.supervisor import run_trial
from runner.trial.trial import Trial
from tests.support import ROOT, require, spec_of

FIXTURE = ROOT / "tests/fixtures/format-1-stopped"
COMMANDS = yaml.safe_load((FIXTURE / "commands.yaml").read_text())
COMMON = COMMANDS.pop("common")


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "project"))
    monkeypatch.syspath_prepend(tmp_path / "project")
    yield lambda name: TrialFolder(shutil.copytree(FIXTURE / "trials" / name, tmp_path / "0"))
    sys.modules.pop("released_user", None)


def assert_goes_on_as_released(name, folder, result):
    assert (result.status, result.resumed_at_steps) == ("ok", [6]), result.reason
    released = json.loads((FIXTURE / "trials" / name / "finished.json").read_text())
    events = folder.read_events()[0]
    logged = {
        f"{each.kind} {key} {each.step}": value for each in events for key, value in each.values.items()
    }
    assert {key: logged.get(key) for key in released} == pytest.approx(released, rel=1e-4)
    assert (result.metrics.steps, result.metrics.samples_seen) == (15, 108)


@pytest.mark.parametrize("name", ["groups", "loss", "text", pytest.param("keras", marks=pytest.mark.slow)])
def test_in_one_process(stopped, name):
    require(name != "keras" or find_spec("keras"), "keras")
    folder = stopped(name)
    assert_goes_on_as_released(name, folder, Trial(stored_spec(folder, {}), folder).run())


@pytest.mark.slow
def test_in_two_processes(stopped):
    folder = stopped("two_processes")
    with closing(Children(reuse_imports=False)) as children:
        assert_goes_on_as_released(
            "two_processes", folder, run_trial(stored_spec(folder, {}), folder, children)
        )


@pytest.mark.parametrize("name", COMMANDS)
def test_the_same_command_and_yaml_give_the_same_settings(stopped, name):
    words = f"{COMMON} {COMMANDS[name]}".split()
    overrides = {word.partition("=")[0].lstrip("+"): word for word in words}.values()
    assert spec_of(*overrides) == stored_spec(stopped(name), {})
