"""The real command under kills, neighbours and a disk that refuses."""

import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, suppress

import psutil
import pytest
import torch

from tests.support import (
    command,
    is_running,
    mlflow_runs,
    planted,
    require,
    small,
    start,
    stored_results,
    sweep_folder,
    train_here,
    wait_until,
)
from tests.support.gated import gate

pytestmark = pytest.mark.slow

STEPS = 60
WORK = (*planted("convnet"), f"steps={STEPS}", "batch=16", "augment=crop_flip", "eval_every=5")
SLOWED = ("checkpoint_every=0.01", "+hooks.pause={_target_:tests.sweep.test_faults.Pause}")


class Pause:
    """Makes a trial last long enough to be hit."""

    def step(self, trial):
        time.sleep(0.04)


class WaitForFour:
    """Holds a trial until four have begun."""

    def start(self, trial):
        wait_until(lambda: len(list(trial.folder.parents[1].glob("*/0/metrics.jsonl"))) == 4)


def metrics_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("outputs/*/*/metrics.jsonl"))


def finished(folder):
    files = {file: file.read_text() for file in folder.glob("outputs/*/*/result.json")}
    return {file: text for file, text in files.items() if json.loads(text)["status"] == "ok"}


def kill_parent(process):
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.communicate()
    wait_until(lambda: not any(map(is_running, descendants)))


def kill_child(process):
    """Whether one was there to be killed."""
    parent = psutil.Process(process.pid)
    with suppress(psutil.NoSuchProcess):
        for child in parent.children(recursive=True):
            if any(file.path.endswith("trial.log") for file in child.open_files()):
                child.kill()
                return True
    return False


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4))
def test_kills_at_random_moments_lose_nothing_and_log_nothing_twice(tmp_path, seed):
    draw, min_kills, trials = random.Random(seed), 8, 4
    with start(tmp_path, *small(*WORK, *SLOWED), f"seed=range({trials})", fresh=True) as process:
        wait_until(lambda: any(tmp_path.glob("outputs/.mlflow.db.*")))
        time.sleep(draw.uniform(0, 0.3))
        kill_parent(process)
    assert not (tmp_path / "outputs/mlflow.db").exists(), "the kill missed the making of the database"

    kills, kept = 1, {}
    while kills < min_kills:
        with start(tmp_path, "resume") as process:
            for victim in draw.choice(["P", "CP", "CCP"]):
                before = metrics_bytes(tmp_path)
                wait_until(
                    lambda before=before: metrics_bytes(tmp_path) != before or process.poll() is not None
                )
                time.sleep(draw.uniform(0, 1))
                if process.poll() is None:
                    kills += kill_child(process) if victim == "C" else kill_parent(process) is None
        now = finished(tmp_path)
        assert kept.items() <= now.items()
        kept = now
        assert kills >= min_kills or len(kept) < trials, "the sweep ended before the kills did"

    done = command(tmp_path, "resume")
    assert done.returncode == 0, done.stdout + done.stderr
    assert kept.items() <= finished(tmp_path).items()
    assert any(result["resumed_at_steps"] for result in stored_results(tmp_path))
    client, runs = mlflow_runs(tmp_path)
    assert [(run.info.run_name.removeprefix("⚠ "), run.info.status) for run in runs] == [
        (f"seed={number}", "FINISHED") for number in range(trials)
    ]
    for number, run in enumerate(runs):
        whole = train_here(tmp_path / f"whole/{number}", *WORK, f"seed={number}")
        weights = torch.load(sweep_folder(tmp_path) / f"{number}/checkpoint.pt", weights_only=True)
        torch.testing.assert_close(weights, whole.weights, rtol=0, atol=0)
        curve = client.get_metric_history(run.info.run_id, "train/loss")
        assert [point.value for point in sorted(curve, key=lambda point: point.step)] == whole.series(
            "train", "loss"
        )
        assert len(client.get_metric_history(run.info.run_id, "val_accuracy")) == 1
    assert not list(sweep_folder(tmp_path).rglob(".*"))


def test_a_spawned_trial_dies_with_its_parent_and_the_next_command_closes_its_run(tmp_path):
    # torch reads the fallback variable as it loads, so this trial is spawned, as every trial on a Mac is.
    settings = small(*planted("describes_its_process"), "steps=100000000", "mps.fallback=true")
    with start(tmp_path, *settings) as process:
        try:
            wait_until(lambda: metrics_bytes(tmp_path))
            wait_until(lambda: mlflow_runs(tmp_path)[1])
        finally:
            kill_parent(process)
    log = (sweep_folder(tmp_path) / "0/trial.log").read_text()
    assert ("FALLBACK': '1'" in log, f"parent={process.pid} " in log) == (True, True)

    assert [run.info.status for run in mlflow_runs(tmp_path)[1]] == ["RUNNING"]
    done = command(tmp_path, "list")
    assert f"To go on: python -m runner resume {sweep_folder(tmp_path).name}" in done.stderr
    assert [run.info.status for run in mlflow_runs(tmp_path)[1]] == ["KILLED"]
    assert command(tmp_path, "list").stderr == ""


@pytest.mark.mac
def test_ctrl_c_then_resume_goes_on_in_the_same_run(tmp_path):
    with start(tmp_path, *small("steps=200", "seed=0,1", *gate(tmp_path))) as process:
        try:
            wait_until((tmp_path / "reached-0").exists)
            assert "still running" in command(tmp_path, "resume").stderr
            process.send_signal(signal.SIGINT)
            stdout, stderr = process.communicate(timeout=120)
        finally:
            process.kill()
    assert (process.returncode, stderr) == (130, "")
    (tmp_path / "open").touch()
    before = [run.info.run_id for run in mlflow_runs(tmp_path)[1]]
    done = command(tmp_path, *re.search(r"To go on: python -m runner (.*)", stdout)[1].split())
    assert (done.returncode, done.stderr) == (0, "")
    assert [result["metrics"]["steps"] for result in stored_results(tmp_path)] == [200, 200]
    runs = mlflow_runs(tmp_path)[1]
    assert [run.info.run_id for run in runs][: len(before)] == before
    assert [(run.info.status, run.data.tags["status"]) for run in runs] == [("FINISHED", "ok")] * 2


def test_four_sweeps_at_once_in_an_empty_folder(tmp_path):
    overrides = small("seed=0,1", "+hooks.gate={_target_:tests.sweep.test_faults.WaitForFour}")
    with ExitStack() as stack:
        processes = [stack.enter_context(start(tmp_path, *overrides)) for _ in range(4)]
        outputs = [process.communicate() for process in processes]
    assert [process.returncode for process in processes] == [0] * 4
    for stdout, stderr in outputs:
        assert "shared the machine" in " ".join(stdout.split())
        assert ("MLflow did not" in stdout, stderr) == (False, "")
    runs = mlflow_runs(tmp_path)[1]
    assert list(Counter(run.data.tags["sweep"] for run in runs).values()) == [2] * 4
    assert {run.info.status for run in runs} == {"FINISHED"}


class FillsTheDisk:
    """Limits the files of the trial's process to 2 MB, if the environment asks for that."""

    def start(self, trial):
        if "DISK_IS_FULL" in os.environ:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, 2_000_000))


@pytest.mark.parametrize(
    "no_room",
    [
        pytest.param({"under": ("sh", "-c", 'ulimit -f 20; exec "$@"', "sh")}, marks=pytest.mark.long),
        {"env": {"DISK_IS_FULL": "1"}},
    ],
    ids=["not even for the database and the report", "not for the wide model's weights"],
)
def test_a_full_disk_is_named_and_resume_finishes_once_there_is_room(tmp_path, no_room):
    hook = "+hooks.disk={_target_:tests.sweep.test_faults.FillsTheDisk}"
    done = command(tmp_path, *small("model.hidden=[8],[400]", hook), **no_room)
    said = " ".join((done.stdout + done.stderr).split())
    assert done.returncode == 1
    assert ("Free some space" in said, "runner resume" in said, "Traceback" in said) == (True, True, False)
    assert command(tmp_path, "resume").returncode == 0
    assert [run.info.status for run in mlflow_runs(tmp_path)[1]] == ["FINISHED"] * 2


def test_a_read_only_folder_refuses_training_and_still_compares(tmp_path):
    # Permissions bind root only once it gives up the right to override them.
    bound = (
        ("setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override") if os.getuid() == 0 else ()
    )
    require(
        not bound or (shutil.which("setpriv") and subprocess.run([*bound, "true"]).returncode == 0),
        "setpriv, to bind root by permissions",
    )
    assert command(tmp_path, *small()).returncode == 0
    subprocess.run(["chmod", "-R", "a-w", tmp_path], check=True)
    try:
        for arguments in (small(), ["resume"]):
            done = command(tmp_path, *arguments, under=bound)
            assert done.returncode != 0
            assert re.fullmatch(r"Error: Cannot [^\n]*Permission denied[^\n]*writ[^\n]*\n", done.stderr)
        done = command(tmp_path, "compare", "--format", "json", under=bound)
        assert [row["status"] for row in json.loads(done.stdout)] == ["ok"]
    finally:
        subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)
