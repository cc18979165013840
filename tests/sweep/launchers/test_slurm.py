"""`launcher=slurm`, on a real cluster of one node."""

import re
import signal

import pytest
import torch

from runner.cli.main import main
from runner.errors import RequestError
from runner.records.outputs import SweepFolder
from runner.sweep.launchers.slurm.submission import _request
from tests.support import (
    command,
    mlflow_runs,
    small,
    spec_of,
    start,
    stored_results,
    sweep_folder,
    wait_until,
)
from tests.support.cluster import local_cluster
from tests.support.gated import gate


@pytest.fixture(scope="module")
def _cluster():
    pytest.importorskip("submitit")
    with local_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(_cluster):
    yield _cluster
    _cluster.drain()


def arrays(cluster):
    return set(cluster.jobs("%F"))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("slurm.time=2h", "should be minutes"),
        ("slurm.memory=32", "with a unit"),
        ("parallel=2", "use slurm.at_once"),
        ("+slurm.options.array=5", "leave array to runner"),
        ("slurm.partition='a\nb'", "one line"),
    ],
)
def test_a_wrong_setting_is_refused(setting, message):
    with pytest.raises(RequestError, match=message):
        spec_of("launcher=slurm", setting)


@pytest.mark.parametrize(
    ("settings", "gres"),
    [(["device=cuda", "processes=2"], "gpu:2"), (["device=cpu"], None), (["slurm.gpus=3"], "gpu:3")],
)
def test_a_job_asks_for_the_gpus_that_its_trial_needs(settings, gres):
    assert _request([spec_of(*settings)])["gres"] == gres


def test_away_from_a_cluster_nothing_is_written(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert main(small("launcher=slurm")) == 2
    assert "launcher=slurm needs" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_refused_jobs_are_sent_again_and_devices_are_checked_on_the_node(cluster, tmp_path):
    settings = ("launcher=slurm", "device=cuda:99", "slurm.gpus=0", "slurm.partition=nowhere")
    refused = command(tmp_path, *small(*settings), env=cluster.env)
    assert refused.returncode == 2
    assert re.fullmatch(r"Error: Slurm refused the jobs: .*nvalid partition.*\n", refused.stderr)
    done = command(tmp_path, "resume", "slurm.partition=long", env=cluster.env)
    assert (done.returncode, done.stderr) == (1, "")
    assert [result["status"] for result in stored_results(tmp_path)] == ["unsupported"]


@pytest.mark.slow
def test_an_array_outlives_its_command_and_nothing_running_is_sent_again(cluster, tmp_path, train):
    (project := tmp_path / "my project").mkdir()
    before = arrays(cluster)
    sizes = ("slurm.partition=long", "slurm.time=1:30:00", "slurm.cpus=2", "slurm.at_once=1")
    sweep = small("launcher=slurm", *sizes, "+slurm.options.comment=it is mine", "seed=0,1,2", "epochs=99")
    with start(project, *sweep, *gate(tmp_path, trial=1), env=cluster.env) as process:
        try:
            wait_until((tmp_path / "reached-1").exists)
        finally:
            process.kill()
    assert sorted(cluster.jobs("%K %T %P %l %c %k", "running,pending")) == [
        "1 RUNNING long 1:30:00 2 it is mine",
        "2 PENDING long 1:30:00 2 it is mine",
    ]
    folder = SweepFolder(sweep_folder(project))
    folder.trial(1).marker.unlink()  # as on a shared disk whose locks stay on each machine

    with start(project, "resume", env=cluster.env) as process:
        try:
            assert "3 trials" in process.stdout.readline()
            assert process.stdout.readline().startswith("#1 seed=1")
            (tmp_path / "open").touch()
            stdout, stderr = process.stdout.read(), process.stderr.read()
            assert (process.wait(), stderr) == (0, "")
        finally:
            process.kill()
    assert len(arrays(cluster) - before) == 1
    results = stored_results(project)
    assert [(result["status"], result["resumed_at_steps"]) for result in results] == [("ok", [])] * 3
    for seed, result in enumerate(results):
        assert re.search(rf"{seed} +{seed} +{result['metrics']['samples_per_second']:,.0f} ", stdout)
    weights = torch.load(folder.trial(2).checkpoint_file, weights_only=True)
    torch.testing.assert_close(weights, train("seed=2", "epochs=99").weights, rtol=0, atol=0)
    runs = [(run.info.run_name, run.info.status) for run in mlflow_runs(project)[1]]
    assert (runs, folder.report_file.is_file()) == ([(f"seed={n}", "FINISHED") for n in range(3)], True)


@pytest.mark.slow
def test_jobs_that_are_cancelled_or_out_of_time_are_rows_that_resume_continues(cluster, tmp_path, train):
    before = arrays(cluster)
    sweep = small("launcher=slurm", "slurm.at_once=2", "seed=0,1,2", "epochs=300", "model.hidden=[]")
    with start(tmp_path, *sweep, *gate(tmp_path), env=cluster.env) as process:
        try:
            wait_until(lambda: len(list(tmp_path.glob("reached-*"))) == 2)
            (array,) = arrays(cluster) - before
            cluster.run("scancel", f"{array}_2")
            cluster.run("scancel", f"{array}_0")
            cluster.run("scontrol", "update", f"JobId={array}_1", "TimeLimit=1")
            assert process.communicate(timeout=300)[1] == ""
        finally:
            process.kill()
    assert [
        (result["status"], result["reason"].split(" ", 3)[3][:24]) for result in stored_results(tmp_path)
    ] == [
        ("interrupted", "was cancelled or preempt"),
        ("timeout", "reached its time limit. "),
        ("interrupted", "was cancelled before it "),
    ]

    (tmp_path / "open").touch()
    done = command(tmp_path, "resume", "slurm.time=20", env=cluster.env)
    assert (done.returncode, done.stderr) == (0, "")
    assert [len(result["resumed_at_steps"]) for result in stored_results(tmp_path)] == [1, 1, 0]
    weights = torch.load(sweep_folder(tmp_path) / "1/checkpoint.pt", weights_only=True)
    whole = train("seed=1", "epochs=300", "model.hidden=[]")
    torch.testing.assert_close(weights, whole.weights, rtol=0, atol=0)
    assert [run.info.status for run in mlflow_runs(tmp_path)[1]] == ["FINISHED"] * 3


@pytest.mark.slow
def test_the_shells_defaults_neither_beat_a_setting_nor_hide_a_job(cluster, tmp_path):
    shell = {"SBATCH_JOB_NAME": "mine", "SBATCH_TIMELIMIT": "never", "SQUEUE_PARTITION": "nowhere"}
    late = ("launcher=slurm", "slurm.time=10", "+slurm.options.begin=now+12")
    done = command(tmp_path, *small(*late), env=cluster.env | shell)
    assert done.returncode == 0, done.stdout + done.stderr
