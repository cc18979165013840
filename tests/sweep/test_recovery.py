"""A stored outputs/ folder: moved, damaged, and opened by this version.

tests/fixtures/format-1 is never rewritten. It holds a sweep over `lr` whose four trials are finished,
diverged, interrupted and not begun.
"""

import json
import os
import shutil
import signal

import pytest
import torch

from runner.cli.main import main
from tests.support import ROOT, command, mlflow_runs, stored_results, sweep_folder, train_here

AS_STORED = [("lr=0.01", "FINISHED"), ("lr=1e+38", "FAILED"), ("lr=0.02", "KILLED")]


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "moved here %20 é?")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # or `main` would keep pytest's
    return folder


def runs_in(project):
    return [(run.info.run_name.removeprefix("⚠ "), run.info.status) for run in mlflow_runs(project)[1]]


def test_it_compares(project, capsys):
    assert main(["compare", "--format", "json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [row["status"] for row in rows] == ["ok", "diverged", "interrupted"]
    assert (rows[0]["val_accuracy"], round(rows[0]["samples_per_second"])) == (0.92, 10010)


@pytest.mark.slow
def test_it_resumes_to_the_weights_of_an_unbroken_run(project, tmp_path):
    sweep = sweep_folder(project)
    ended = [(sweep / f"{number}/result.json").read_bytes() for number in (0, 1)]
    done = command(project, "resume")
    assert (done.returncode, done.stderr) == (1, "")  # for the diverged trial
    assert [(sweep / f"{number}/result.json").read_bytes() for number in (0, 1)] == ended
    results = stored_results(project)
    assert [(r["status"], r["resumed_at_steps"]) for r in results[2:]] == [("ok", [25]), ("ok", [])]
    assert runs_in(project) == [*AS_STORED[:2], ("lr=0.02", "FINISHED"), ("lr=0.03", "FINISHED")]

    arguments = json.loads((sweep / "sweep.json").read_text())["arguments"]
    whole = train_here(tmp_path / "0", *arguments, "lr=0.02")
    weights = torch.load(sweep / "2/checkpoint.pt", weights_only=True)
    torch.testing.assert_close(weights, whole.weights, rtol=0, atol=1e-3)  # It began on another processor.


def test_a_cut_off_result_is_named_and_the_rest_opens(project, capsys):
    os.truncate(sweep_folder(project) / "1/result.json", 100)
    assert main(["compare"]) == main(["sync"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert ("92.0%" in shown, shown.count("is cut off or damaged"), "runner resume" in shown) == (
        True,
        2,
        True,
    )


def test_a_cut_off_sweep_is_named_and_other_sweeps_sync(project, capsys):
    whole = sweep_folder(project)
    os.truncate(shutil.copytree(whole, whole.with_name("broken")) / "sweep.json", 50)
    assert (main(["compare"]), main(["sync"])) == (0, 1)
    shown = capsys.readouterr()
    assert ("up to date" in shown.out, "broken/sweep.json is cut off" in shown.err) == (True, True)


def test_a_result_from_a_later_version_asks_for_an_upgrade(project, capsys):
    file = sweep_folder(project) / "sweep.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 2}))
    assert main(["compare"]) == 2
    assert "later version of runner" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"), [(["lr=1"], "cannot be changed"), (["nope"], "no sweep 'nope'")]
)
def test_a_wrong_resume_is_refused(project, capsys, words, message):
    assert main(["resume", *words]) == 2
    assert message in capsys.readouterr().err
