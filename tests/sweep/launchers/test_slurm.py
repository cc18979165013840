"""`launcher=slurm`, on a real cluster of one node.

A real trial's job needs a new interpreter with torch, so most tests submit a stand-in that only writes files.
"""

import json
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from runner.cli.main import main
from runner.config.plan import PlannedTrial
from runner.errors import RequestError
from runner.records.files import write_record
from runner.records.outputs import SweepFolder
from runner.records.result import Result
from runner.sweep.launchers.slurm import job, launcher, queue, request
from runner.sweep.trial_runner import TrialRunner
from tests.support import (
    command,
    mlflow_runs,
    require,
    small,
    spec_of,
    start,
    stored_results,
    sweep_folder,
    wait_until,
)
from tests.support.cluster import local_cluster
from tests.support.gated import gate

# Defaults that a user's shell may hold. Each would break a sweep if it reached Slurm's commands.
SHELL = {
    "SBATCH_JOB_NAME": "mine",
    "SBATCH_TIMELIMIT": "never",
    "SBATCH_EXPORT": "NONE",
    "SRUN_EXPORT_ENV": "NONE",
    "SBATCH_ARRAY_INX": "2",
    "SBATCH_WAIT": "1",
    "SQUEUE_PARTITION": "nowhere",
}


@pytest.fixture(scope="module")
def _cluster():
    require(find_spec("submitit"), "submitit")
    with local_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(_cluster):
    yield _cluster
    _cluster.drain()


def arrays(cluster):
    return set(cluster.jobs("%F"))


@pytest.fixture
def launch(cluster, tmp_path, monkeypatch):
    """Launches stand-in trials in `tmp_path`, and returns their results. It also fills `.warnings`."""

    def stand_in(path):
        """It is local so that it is pickled by value, and the job imports none of the tests."""
        result = {"status": "ok", "config": {"environment": dict(os.environ)}}
        Path(path, "scratch").write_text(json.dumps(result))
        Path(path, "scratch").rename(Path(path, "result.json"))

    def launch(count, *settings):
        spec, folder = spec_of("launcher=slurm", *settings), SweepFolder(tmp_path)
        slurm = launcher.SlurmLauncher(spec.slurm, TrialRunner(folder), launch.warnings.append)
        slurm.launch([PlannedTrial(number, spec) for number in range(count)])
        return [trial.read_result() for trial in folder.trials()]

    launch.warnings = []
    monkeypatch.setenv("SLURM_CONF", cluster.env["SLURM_CONF"])
    monkeypatch.setattr(job, "run", stand_in)
    monkeypatch.setattr(launcher, "_CHECK_FILES_SECONDS", 0.1)
    monkeypatch.setattr(launcher, "_FIRST_POLL_SECONDS", 0.3)
    monkeypatch.setattr(launcher, "_MAX_POLL_SECONDS", 0.3)
    return launch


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
    spec = spec_of(*settings)
    assert request.sbatch_parameters(spec.slurm, [spec])["gres"] == gres


def test_away_from_a_cluster_nothing_is_written(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert main(small("launcher=slurm")) == 2
    assert "launcher=slurm needs" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_cluster_that_only_sbatch_would_use_is_refused(monkeypatch):
    require(find_spec("submitit") and shutil.which("sbatch"), "Slurm and submitit")
    monkeypatch.setenv("SBATCH_CLUSTERS", "other")
    with pytest.raises(RequestError, match="Set SLURM_CLUSTERS instead"):
        request.check([])


@pytest.mark.parametrize(
    ("reason", "partition", "is_hopeless"),
    [
        ("QOSMaxWallDurationPerJobLimit", "gpu", True),
        ("AssocMaxGRESPerJob", "gpu", True),
        ("QOSMinGRES", "gpu", True),
        ("DependencyNeverSatisfied", "gpu", True),
        ("PartitionTimeLimit", "short,long", False),
        ("PartitionNodeLimit", "gpu", False),
        ("QOSMaxGRESPerUser", "gpu", False),
        ("AssocMaxJobsLimit", "gpu", False),
        ("ReqNodeNotAvail, Reserved for maintenance", "gpu", False),
        ("Resources", "gpu", False),
    ],
)
def test_only_a_limit_on_the_job_itself_means_that_it_can_never_start(reason, partition, is_hopeless):
    """These are squeue's reason codes. Most need an accounting database, which the test cluster lacks."""
    assert queue.QueuedJob("7", "PENDING", partition, reason).can_never_start == is_hopeless


@pytest.mark.parametrize(
    ("log", "status", "reason"),
    [
        ("*** JOB 7 ON n CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***", "timeout", "time limit"),
        ("*** JOB 7 ON n CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION ***", "interrupted", "preempted"),
        ("python: No such file or directory", "killed", "No such file"),
        (None, "interrupted", "before it began"),
    ],
)
def test_a_jobs_log_tells_why_it_left_no_result(tmp_path, log, status, reason):
    (tmp_path / "slurm").mkdir()
    if log:
        (tmp_path / "slurm/7_0_log.out").write_text(log)
    ending = job.ending(SweepFolder(tmp_path).trial(0), "7")
    assert (ending[0], reason in ending[1]) == (status, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        # Slurm's first reason is PartitionConfig, which its scheduler later makes more precise.
        ("slurm.partition=hour slurm.time=2:00:00", r"never start the jobs \(Partition(Config|TimeLimit)"),
        ("slurm.cpus=99", "more time or resources than the partition allows"),
        ("slurm.partition=nowhere", "refused the jobs: .*nvalid partition"),
    ],
)
def test_jobs_that_cannot_start_end_the_command_and_lose_nothing(
    cluster, launch, tmp_path, settings, message
):
    (tmp_path / "0").mkdir()
    write_record(earlier := tmp_path / "0/result.json", Result(status="timeout", config={}))
    before = earlier.read_bytes()
    with pytest.raises(RequestError, match=message + ".*runner resume"):
        launch(2, *settings.split())
    assert (cluster.jobs("%i", "pending"), earlier.read_bytes()) == ([], before)
    assert [result.status for result in launch(2, "slurm.partition=hour", "slurm.time=30")] == ["ok"] * 2


@pytest.mark.slow
def test_resume_replaces_a_job_that_can_never_start(cluster, launch, tmp_path):
    name = queue.register_array(SweepFolder(tmp_path), [0], [])
    cluster.run("sbatch", "-J", name, "-p", "hour", "-t", "120", "-o", os.devnull, "--wrap=true")
    wait_until(lambda: cluster.jobs("%r", "pending") == ["PartitionTimeLimit"])
    assert [result.status for result in launch(1)] == ["ok"]
    assert cluster.jobs("%i", "pending") == []


@pytest.mark.slow
def test_a_job_that_may_yet_start_is_awaited_with_its_reason_until_it_is_cancelled(cluster, launch):
    with ThreadPoolExecutor() as thread:
        results = thread.submit(launch, 1, "slurm.partition=closed")
        try:
            wait_until(lambda: launch.warnings or results.done(), seconds=60)
            assert cluster.jobs("%r", "pending") == ["PartitionDown"]
        finally:
            cluster.drain()
    assert launch.warnings == ["Slurm keeps jobs waiting, and gives the reason PartitionDown."]
    assert [(r.status, "before it began" in r.reason) for r in results.result()] == [("interrupted", True)]


@pytest.mark.slow
def test_more_trials_than_an_array_may_hold_go_in_several(cluster, launch):
    assert re.search(r"MaxArraySize += 3\n", cluster.run("scontrol", "show", "config"))
    before = arrays(cluster)
    assert [result.status for result in launch(4)] == ["ok"] * 4
    assert (len(arrays(cluster) - before), launch.warnings) == (2, [])


@pytest.mark.slow
def test_at_once_holds_across_arrays(cluster, launch, monkeypatch):
    def run(*arguments):
        pending.append(len(cluster.jobs("%i", "pending")))
        return real(*arguments)

    real, pending = queue._run, []
    monkeypatch.setattr(queue, "_run", run)
    results = launch(4, "slurm.at_once=2", "+slurm.options.begin=now+2")  # The delay keeps jobs pending.
    assert ([result.status for result in results], max(pending)) == (["ok"] * 4, 2)
    assert "submitted only as others end" in launch.warnings[0]


LIMITED_SBATCH = """#!/bin/sh
last=$(sed -n 's/.*--array=0-\\([0-9]*\\).*/\\1/p' "$1")
if [ $(($(squeue -h -r | wc -l) + ${{last:-0}} + 1)) -gt {limit} ]; then
    echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2
    echo "sbatch: error: Batch job submission failed: Job violates accounting/QOS policy \\
(job submit limit, user's size and/or time limits)" >&2
    exit 1
fi
exec {sbatch} "$@"
"""


@pytest.mark.slow
def test_a_limit_on_submitted_jobs_is_waited_out(launch, tmp_path, monkeypatch):
    """MaxSubmitJobs needs an accounting database, so a script around sbatch refuses in Slurm's words."""
    (wrapper := tmp_path / "bin/sbatch").parent.mkdir()
    wrapper.touch(0o755)
    real = shutil.which("sbatch")
    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")
    wrapper.write_text(LIMITED_SBATCH.format(limit=0, sbatch=real))
    with pytest.raises(RequestError, match="refused the jobs: QOSMaxSubmitJobPerUserLimit"):
        launch(3)
    wrapper.write_text(LIMITED_SBATCH.format(limit=2, sbatch=real))
    assert [result.status for result in launch(3)] == ["ok"] * 3


@pytest.mark.slow
def test_the_shells_defaults_neither_beat_a_setting_nor_hide_a_variable(launch, monkeypatch):
    for name, value in (SHELL | {"MY_PASSWORD": "open sesame"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(request, "finding_runner", lambda: {"FROM_THE_SCRIPT": "yes"})
    for result in launch(2, "slurm.time=10", "+slurm.options.begin=now+2"):
        assert result.status == "ok", result.reason
        seen = result.config["environment"]
        assert (seen["MY_PASSWORD"], seen["FROM_THE_SCRIPT"]) == ("open sesame", "yes")
    assert os.environ["SBATCH_EXPORT"] == "NONE"


@pytest.mark.slow
def test_an_array_outlives_its_command_and_a_cancelled_job_resumes(cluster, tmp_path, train):
    (project := tmp_path / "my project").mkdir()
    before, env = arrays(cluster), cluster.env | SHELL
    sizes = ("slurm.partition=long", "slurm.time=1:30:00", "slurm.cpus=2", "slurm.at_once=1", "slurm.gpus=0")
    sweep = small(
        "launcher=slurm", *sizes, "+slurm.options.comment=it is mine", "epochs=99", "device=cpu,cuda:99"
    )
    with start(project, *sweep, *gate(tmp_path), env=env) as process:
        try:
            wait_until(lambda: (tmp_path / "reached-0").exists() or process.poll() is not None)
        finally:
            process.kill()
    assert sorted(cluster.jobs("%K %T %P %l %c %k", "running,pending")) == [
        "0 RUNNING long 1:30:00 2 it is mine",
        "1 PENDING long 1:30:00 2 it is mine",
    ]
    folder = SweepFolder(sweep_folder(project))
    folder.trial(0).marker.unlink()  # as on a shared disk whose locks stay on each machine

    with start(project, "resume", env=env) as process:
        try:
            assert "2 trials" in process.stdout.readline()
            assert next(line for line in process.stdout if line.startswith("#")).startswith("#0 device=cpu")
            (array,) = arrays(cluster) - before
            cluster.run("scancel", f"{array}_0")
            assert process.communicate(timeout=300)[1] == ""
        finally:
            process.kill()
    assert arrays(cluster) - before == {array}
    cancelled, without_device = stored_results(project)
    assert (cancelled["status"], without_device["status"]) == ("interrupted", "unsupported")
    assert "was cancelled or preempted" in cancelled["reason"]

    (tmp_path / "open").touch()
    done = command(project, "resume", "slurm.time=20", env=env)
    assert (done.returncode, done.stderr) == (0, "")
    resumed = stored_results(project)[0]
    assert (len(resumed["resumed_at_steps"]), resumed["config"]["slurm"]["time"]) == (1, "20")
    assert f" {resumed['metrics']['samples_per_second']:,.0f} " in done.stdout
    weights = torch.load(folder.trial(0).checkpoint_file, weights_only=True)
    torch.testing.assert_close(weights, train("epochs=99").weights, rtol=0, atol=0)
    assert [run.data.tags["status"] for run in mlflow_runs(project)[1]] == ["ok", "unsupported"]
    assert folder.report_file.is_file()


@pytest.mark.slow
@pytest.mark.long
def test_a_job_that_is_out_of_time_is_a_row_that_resume_continues(cluster, tmp_path):
    """Slurm's shortest time limit is a minute."""
    done = command(
        tmp_path, *small("launcher=slurm", "slurm.time=1", "epochs=300", *gate(tmp_path)), env=cluster.env
    )
    (result,) = stored_results(tmp_path)
    assert (done.returncode, result["status"], "time limit" in result["reason"]) == (1, "timeout", True)
    (tmp_path / "open").touch()
    assert command(tmp_path, "resume", "slurm.time=20", env=cluster.env).returncode == 0
    assert len(stored_results(tmp_path)[0]["resumed_at_steps"]) == 1
