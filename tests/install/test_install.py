"""Setting up: the Makefile, a built wheel, and a git URL."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import ROOT, command, small, stored_results


def test_make_says_how_to_get_a_python(tmp_path, monkeypatch):
    monkeypatch.delenv("MAKEFLAGS", raising=False)  # those of the make that runs these tests
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    done = subprocess.run(["make", "run", "PYTHON=false"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode != 0
    assert "needs Python 3.11 to 3.14" in done.stderr
    assert "brew install" in done.stderr


@pytest.mark.slow
def test_the_sweep_of_make_run_learns_and_is_timed(tmp_path):
    (recipe,) = [line for line in (ROOT / "Makefile").read_text().splitlines() if "-m runner" in line]
    done = command(tmp_path, *recipe.partition("-m runner")[2].split())
    assert done.returncode == 0, done.stderr
    results = stored_results(tmp_path)
    assert [result["config"]["batch"] for result in results] == [32, 64, 128]
    for result in results:
        assert result["metrics"]["val_accuracy"] > 0.9
        assert result["metrics"]["samples_per_second"] > 0
        assert not any("Too short" in warning for warning in result["warnings"])


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_it_runs_from_any_folder(tmp_path, source):
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "-o", tmp_path / "dist", ROOT], check=True)
        (package,) = tmp_path.glob("dist/*.whl")
    else:
        package = f"git+{ROOT.as_uri()}"
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package], check=True
    )
    # The dependencies are borrowed. A path in a .pth file does not bring that folder's own .pth files along.
    (site,) = tmp_path.glob("env/lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    folder = tmp_path / "elsewhere"
    folder.mkdir()
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*arguments):
        return subprocess.run(
            [python, *arguments], cwd=folder, env=env, check=True, stdout=subprocess.PIPE, text=True
        )

    assert Path(run("-c", "import runner; print(runner.__file__)").stdout).is_relative_to(site)
    run("-m", "runner", "recipe=quickstart", *small())
    assert [result["status"] for result in stored_results(folder)] == ["ok"] * 3
