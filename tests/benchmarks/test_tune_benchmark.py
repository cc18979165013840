"""The benchmark of `tune` runs, and its trials take turns. No speed is asserted."""

import fcntl
from types import SimpleNamespace

import pytest
from torch import nn

from benchmarks import cases, tune
from tests.support.stacks import ON_DISK


def test_a_trial_holds_the_lock_from_its_start_to_its_end(tmp_path):
    turn, trial = cases.TrainingLock(str(tmp_path / "lock")), SimpleNamespace(model=nn.Linear(2, 2))
    with (tmp_path / "lock").open() as other:
        turn.start(trial)
        with pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        turn.end(trial)
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.slow
@pytest.mark.usefixtures("preloaded_command")
def test_parallel_commands_give_the_results_in_the_order_of_the_cases():
    results = cases.run([["model=mlp", f"batch={batch}"] for batch in (8, 4, 16)], "steps=2", commands=2)
    assert [(result["config"]["batch"], result["status"]) for result in results] == [
        (8, "ok"),
        (4, "ok"),
        (16, "ok"),
    ]
    assert all("turn" in result["config"]["hooks"] for result in results)


@pytest.mark.long
@pytest.mark.usefixtures("preloaded_command")
def test_tune_is_compared_with_a_small_grid(capsys):
    work = tune.Work(
        ("model.layers=1", "memory_limit=1GB"), ("keep",), (4, 8), time_budget=20, grid_seconds=0.05
    )
    tune.report("cpu", 2, ON_DISK, work)
    printed = capsys.readouterr().out
    assert "Grid: 4 trials, 0 out of memory" in printed
    assert "(tune's)" in printed
    assert "MISSED" in printed  # A third of four trials is one.
