"""Setting up: the Makefile and a git URL. test_readme.py installs the wheel."""

import shutil
import subprocess

import pytest

from tests.support import ROOT
from tests.support.environments import install, new_environment


def test_make_says_how_to_get_a_python(tmp_path, monkeypatch):
    monkeypatch.delenv("MAKEFLAGS", raising=False)  # those of the make that runs these tests
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    done = subprocess.run(["make", "run", "PYTHON=false"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode != 0
    assert "needs Python 3.11 to 3.14" in done.stderr
    assert "brew install" in done.stderr


@pytest.mark.slow
def test_installed_from_git_it_finds_its_settings_and_recipes(tmp_path):
    python = new_environment(tmp_path / "env")
    install(python, f"git+{ROOT.as_uri()}")
    arguments = [python, "-I", "-m", "runner", "recipe=quickstart", "--cfg", "job"]
    assert "resnet18" in subprocess.check_output(arguments, cwd=tmp_path, text=True)
