"""The real command: its processes, files, terminal output and exit status."""

import json
import os
import re
import subprocess
import sys
import time
from importlib.util import find_spec

import psutil
import pytest
import yaml

from runner.cli.train import exit_status
from runner.common import machine
from runner.records.outputs import TrialFolder
from runner.records.result import Result
from runner.sweep.children import Children
from runner.sweep.supervisor import run_trial
from tests.support import (
    ROOT,
    command,
    is_running,
    mlflow_runs,
    planted,
    require,
    small,
    spec_of,
    start,
    stored_results,
    sweep_folder,
    wait_until,
)


@pytest.mark.mac
def test_a_sweep_from_the_command_to_its_files_and_mlflow(tmp_path):
    folder = tmp_path / "a %20 é?"  # MLflow would open another file if this were not escaped
    folder.mkdir()
    done = command(folder, *small(*planted("describes_its_process"), "epochs=3"), "-m", "batch=8,16,32")
    assert (done.returncode, done.stderr) == (0, "")
    results, sweep = stored_results(folder), sweep_folder(folder)

    logs = [(sweep / str(number) / "trial.log").read_text() for number in range(3)]
    assert len({re.search(r"pid=(\d+)", log)[1] for log in logs}) == 3
    for number, (result, batch) in enumerate(zip(results, (8, 16, 32), strict=True)):
        assert (result["format"], result["status"], result["environment"]["device"]) == (1, "ok", "cpu")
        assert yaml.safe_load((sweep / f"{number}/config.yaml").read_text())["batch"] == batch
        assert result["metrics"]["steps"] == 3 * -(-200 // batch)
        assert {file.name for file in (sweep / str(number)).iterdir()} == {
            *("config.yaml", "metrics.jsonl", "trial.log", "checkpoint.pt", "confusion.json", "result.json"),
            *("best.pt", "preprocessing.json", "diagnostics.json", "code", "state"),
        }
        speed = result["metrics"]["samples_per_second"]
        ratio, accuracy = (
            speed / results[0]["metrics"]["samples_per_second"],
            result["metrics"]["val_accuracy"],
        )
        assert re.search(rf" {batch} +{speed:,.0f} +{ratio:.2f}x .*B +{accuracy:.1%}", done.stdout)

    *lines, link = done.stdout.splitlines()
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/#/experiments/1/runs\?.*", link)
    assert max(len(line) for line in lines if "outputs/" not in line and line != link) <= 80
    assert "\x1b" not in done.stdout
    assert [path.name for path in tmp_path.rglob("*") if path.name in ("mlflow.db", "mlruns")] == [
        "mlflow.db"
    ]

    client, runs = mlflow_runs(folder)
    assert [run.info.run_name.removeprefix("⚠ ") for run in runs] == ["batch=8", "batch=16", "batch=32"]
    for run, result in zip(runs, results, strict=True):
        data = run.data
        assert (run.info.status, data.tags["sweep"]) == ("FINISHED", sweep.name)
        assert "mlflow.parentRunId" not in data.tags
        assert (data.params["model"], data.params["environment.device"]) == ("lenet", "cpu")
        for name in ("samples_per_second", "val_accuracy", "peak_memory_bytes"):
            assert data.metrics[name] == pytest.approx(result["metrics"][name], rel=1e-4)
        assert len(client.get_metric_history(run.info.run_id, "train/loss")) == result["metrics"]["steps"]
        assert {"config.yaml", "trial.log"} <= {file.path for file in client.list_artifacts(run.info.run_id)}


@pytest.mark.slow
@pytest.mark.mac
def test_every_kind_of_failure_becomes_a_row_and_the_sweep_goes_on(tmp_path):
    done = command(tmp_path, *small(*planted("by_seed")), "seed=1,3,4,5,6,0")
    assert (done.returncode, done.stderr) == (1, "")
    results = stored_results(tmp_path)
    assert [result["status"] for result in results] == ["oom", "killed", "error", "error", "killed", "ok"]
    causes = ("main memory", "SIGKILL", "RuntimeError", "exited with code 0", "failed assertion")
    for number, cause in enumerate(causes):
        assert cause in results[number]["reason"]
        assert done.stdout.index(cause) < done.stdout.index("seed=0: ok")
    assert "planted_models.py" in done.stdout
    assert "runner/trial" not in done.stdout
    statuses = [run.info.status for run in mlflow_runs(tmp_path)[1]]
    assert statuses == ["FAILED", "KILLED", "FAILED", "FAILED", "KILLED", "FINISHED"]


@pytest.mark.slow
def test_a_device_that_is_missing_is_a_row_if_another_is_there(tmp_path):
    done = command(tmp_path, *small("device=cpu,cuda:99"))
    assert done.returncode == 0
    assert [result["status"] for result in stored_results(tmp_path)] == ["ok", "unsupported"]


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [("ok", 0), ("ok oom unsupported", 0), ("oom", 1), ("ok diverged", 1), ("ok timeout", 1), ("", 1)],
)
def test_exit_status(statuses, expected):
    assert exit_status(Result(status=status, config={}) for status in statuses.split()) == expected


@pytest.mark.slow
def test_what_only_the_supervisor_can_see(tmp_path, children, monkeypatch):
    numbers = iter(range(9))

    def supervised(*overrides):
        folder = TrialFolder(tmp_path / str(next(numbers)))
        return run_trial(spec_of(*small(*overrides)), folder, children), folder.log_file.read_text()

    for limit in ("timeout=0.5", "stall_timeout=0.5"):
        result, _ = supervised(*planted("hangs"), limit)
        assert (result.status, limit.partition("=")[0] in result.reason) == ("timeout", True)

    result, _ = supervised(*planted("talks_like_metal"))
    assert (result.status, "command buffer" in result.reason) == ("error", True)
    result, _ = supervised(*planted("talks_like_metal"), "seed=1")
    assert any("CPU fallback: aten::linalg_svd" in warning for warning in result.warnings)

    # On a small machine, the low watermark would be lower.
    monkeypatch.setattr(machine, "installed_memory", lambda: 64 * 2**30)
    _, log = supervised(*planted("describes_its_process"), "mps.memory_fraction=0.5")
    for setting in ("FALLBACK': '0'", "HIGH_WATERMARK_RATIO': '0.5'", "LOW_WATERMARK_RATIO': '0.4'"):
        assert setting in log


def test_on_a_mac_trials_are_spawned(tmp_path, monkeypatch):
    with monkeypatch.context() as mac:
        mac.setattr(sys, "platform", "darwin")
        children = Children(reuse_imports=True)
    arguments = [str(tmp_path), spec_of(*small()).as_config()]
    with children.start("train", arguments, tmp_path / "log", {}) as child:
        assert psutil.Process(child.pid).ppid() == os.getpid()


@pytest.mark.slow
@pytest.mark.mac
def test_curves_are_live_and_a_stopped_sweep_leaves_nothing_running(tmp_path):
    def has_a_curve():
        time.sleep(0.2)  # Each look opens the database, which costs CPU time.
        return (tmp_path / "outputs/mlflow.db").exists() and any(
            "train/loss" in run.data.metrics and run.info.status == "RUNNING"
            for run in mlflow_runs(tmp_path)[1]
        )

    with start(tmp_path, *small("steps=100000000", "model.hidden=[]", "seed=0,1")) as process:
        try:
            wait_until(has_a_curve)
            descendants = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
            stdout, stderr = process.communicate(timeout=120)
        finally:
            process.kill()
    assert descendants
    wait_until(lambda: not any(map(is_running, descendants)))
    assert (process.returncode, stderr) == (130, "")
    assert f"To go on: python -m runner resume {sweep_folder(tmp_path).name}\n" in stdout
    assert (sweep_folder(tmp_path) / "0/resume.pt").is_file()
    assert [result["status"] for result in stored_results(tmp_path)] == ["interrupted"]
    assert json.loads((sweep_folder(tmp_path) / "sweep.json").read_text())["status"] == "interrupted"
    assert [run.info.status for run in mlflow_runs(tmp_path)[1]] == ["KILLED"]


@pytest.mark.slow
def test_a_terminal_shows_a_live_bar(tmp_path):
    terminal = {"TERM": "xterm", "FORCE_COLOR": "1"}  # With these, rich takes a pipe for a terminal.
    with start(tmp_path, *small("steps=100000000"), env=terminal) as process:
        shown = b""
        try:
            while shown.count(b"left") < 2 and (more := os.read(process.stdout.fileno(), 4096)):
                shown += more
        finally:
            process.kill()
    assert re.search(r"━.*loss [\d.e-]+ +[\d,]+ samples/s .* left", shown.decode(errors="replace"))


@pytest.mark.slow
def test_from_an_unguarded_script_that_loads_no_torch_and_whose_trials_load_no_mlflow(tmp_path):
    (folder := tmp_path / "a %20 é?").mkdir()
    (folder / "mine.py").write_text(
        "import sys\n"
        "from torch import nn\n"
        "def net(num_classes):\n"
        "    assert 'mlflow' not in sys.modules\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(3072, num_classes))\n"
    )
    (folder / "script.py").write_text(
        "import sys, runner\n"
        f"settings = {small('model=lenet', 'model._target_=mine.net')}\n"
        "results = runner.run(*settings, 'batch=32,64', quiet=True)\n"
        "print([(r.config['batch'], r.status, r.metrics.steps) for r in results], 'torch' in sys.modules)\n"
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    done = subprocess.run([sys.executable, "script.py"], cwd=folder, env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[(32, 'ok', 7), (64, 'ok', 4)] False\n", "")
    assert [run.info.status for run in mlflow_runs(folder)[1]] == ["FINISHED"] * 2


CALLBACK = """from hydra.experimental.callback import Callback

class Recorder(Callback):
    def on_multirun_start(self, config, **_):
        self.seen = []

    def on_job_end(self, config, job_return, **_):
        self.seen.append([config.batch, job_return.return_value])

    def on_multirun_end(self, config, **_):
        open("seen.json", "w").write(str(self.seen))
"""


@pytest.mark.slow
@pytest.mark.parametrize("sweeper", ["basic", pytest.param("optuna", marks=pytest.mark.long)])
def test_hydras_callbacks_hear_of_every_job(tmp_path, sweeper):
    require(sweeper == "basic" or find_spec("optuna"), "hydra-optuna-sweeper")
    (tmp_path / "mine.py").write_text(CALLBACK)
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2"] * (sweeper == "optuna")
    done = command(tmp_path, *small("batch=32,64", "+hydra.callbacks.mine._target_=mine.Recorder", *search))
    assert (done.returncode, done.stderr) == (0, "")
    jobs = [[result["config"]["batch"], result["metrics"]["val_loss"]] for result in stored_results(tmp_path)]
    assert (len(jobs), json.loads((tmp_path / "seen.json").read_text())) == (2, jobs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "status", "run_status"),
    [(0, "ok", "FINISHED"), pytest.param(3, "killed", "KILLED", marks=pytest.mark.long)],
)
def test_hydras_joblib_launcher(tmp_path, seed, status, run_status):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    plugin = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    done = command(tmp_path, *small(*planted("by_seed")), f"seed={seed}", *plugin)
    assert [result["status"] for result in stored_results(tmp_path)] == [status], done.stderr
    assert [run.info.status for run in mlflow_runs(tmp_path)[1]] == [run_status]


@pytest.mark.slow
def test_a_broken_tracking_store_costs_no_result(tmp_path):
    (tmp_path / "outputs").mkdir()
    (tmp_path / "outputs/mlflow.db").write_text("not a database, but long enough to be read as one" * 9)
    done = command(tmp_path, *small())
    assert (done.returncode, stored_results(tmp_path)[0]["status"]) == (0, "ok")
    assert "MLflow did not get everything" in done.stdout


@pytest.mark.slow
def test_telemetry_is_off_before_mlflow_loads():
    # MLflow also turns it off by itself under pytest and CI, so the check runs without their variables.
    check = "import runner.tracking.mirror, mlflow.telemetry.utils as u; print(u.is_telemetry_disabled())"
    env = {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    assert subprocess.run([sys.executable, "-c", check], env=env, capture_output=True).stdout == b"True\n"
