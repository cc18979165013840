"""Readings of the machine: a job's share of it, and systems that refuse to answer."""

import os
import resource
import shutil
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from runner import devices
from runner.common import machine
from runner.data.loaders.choices import choose_loader_options
from runner.devices.speedups import SpeedupFlags
from runner.errors import TrialWarning
from tests.support import spec_of
from tests.support.pictures import make_folder

GB = 10**9


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A machine with 64 cores and 500 GB, of which 400 are free. Calling it writes its control groups."""
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr(machine, "installed_memory", lambda: 500 * GB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=400 * GB))
    monkeypatch.setattr(psutil, "cpu_count", lambda: 64)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: range(64), raising=False)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)

    def write(group, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": group}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def share():
    return machine.total_memory() / GB, machine.available_memory() / GB, machine.usable_cores()


def test_without_a_quota_the_whole_machine_is_usable(node):
    assert share() == (500, 400, 64)
    node("4:memory:/\n1:cpu:/", {"memory/memory.limit_in_bytes": 2**63 - 4096, "cpu/cpu.cfs_quota_us": -1})
    assert share() == (500, 400, 64)


def test_cgroup_v2_with_the_limit_on_a_group_above(node):
    stat = f"anon {GB}\nactive_file {GB}\ninactive_file {3 * GB}"
    job = {"memory.max": 8 * GB, "memory.current": 5 * GB, "memory.stat": stat, "cpu.max": "250000 100000"}
    step = {"job/step/memory.max": "max", "job/step/cpu.max": "max 100000"}
    node("0::/job/step", {f"job/{name}": text for name, text in job.items()} | step)
    assert share() == (8, 7, 3)


def test_cgroup_v1_in_a_container_that_sees_its_group_as_the_root(node):
    files = {
        "memory/memory.limit_in_bytes": 3 * GB,
        "memory/memory.usage_in_bytes": 2 * GB,
        "memory/memory.stat": f"active_file 7\ntotal_active_file 0\ntotal_inactive_file {GB}",
        "cpu,cpuacct/cpu.cfs_quota_us": 100000,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
    }
    node("4:memory:/docker/abc\n1:cpu,cpuacct:/docker/abc", files)
    assert share() == (3, 2, 1)


@pytest.mark.parametrize("memory", [{"SLURM_MEM_PER_NODE": "4096"}, {"SLURM_MEM_PER_CPU": "2048"}])
def test_a_slurm_job_without_control_groups(node, monkeypatch, memory):
    for name, value in (memory | {"SLURM_CPUS_ON_NODE": "2"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(machine, "process_memory", lambda pid: GB if pid == os.getpid() else 0)
    assert share() == (2**32 / GB, (2**32 - GB) / GB, 2)


def test_a_slurm_job_in_a_container_with_a_higher_limit(node, monkeypatch):
    node(
        "0::/", {"memory.max": 64 * GB, "memory.current": GB, "memory.stat": "active_file 0\ninactive_file 0"}
    )
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "4096")
    monkeypatch.setattr(machine, "process_memory", lambda pid: GB if pid == os.getpid() else 0)
    assert share() == (2**32 / GB, (2**32 - GB) / GB, 64)


def workers(*overrides):
    spec = spec_of("device=cpu", "speedups.resident_data=false", *overrides)
    device = devices.select(spec)
    return choose_loader_options(spec, device, SpeedupFlags(spec, device), 0).workers


def test_workers_follow_the_jobs_cores(node, monkeypatch):
    assert workers() == 8
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: [3])
    assert (workers(), workers("workers=all"), workers("workers=3")) == (1, 1, 3)


@pytest.mark.parametrize("hard", [256, resource.RLIM_INFINITY])
def test_workers_fit_in_the_open_files_that_can_be_had(node, monkeypatch, recwarn, hard):
    limits = [(256, hard)]
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: limits.append(new))
    count = workers("workers=12")
    assert count == (5 if hard == 256 else 12)
    assert limits[-1][0] > 3 * 10 * count  # Three loaders, and on macOS ten files for each worker.
    warnings = [str(each.message) for each in recwarn if each.category is TrialWarning]
    assert ["5 workers instead of 12" in text for text in warnings] == [True] * (hard == 256)


def test_the_real_limit_on_open_files_is_raised():
    script = """
import os, resource
from runner.common.machine import raise_open_file_limit
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 600))
print(raise_open_file_limit(500), len([os.dup(1) for _ in range(480)]), raise_open_file_limit(700))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "500 480 600\n"


@pytest.mark.mac
def test_no_reading_of_the_machine_can_end_a_trial(train, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("host_statistics64(HOST_VM_INFO64) syscall failed")

    for query in ("virtual_memory", "swap_memory", "sensors_battery", "cpu_count", "Process"):
        monkeypatch.setattr(psutil, query, fail)
    monkeypatch.setattr(shutil, "disk_usage", fail)
    monkeypatch.setattr(machine, "installed_memory", lambda: None)
    trained = train("speedups.resident_data=false", "workers=0", "memory_limit=2GB")
    assert trained.result.status == "ok", trained.result.reason
    environment = trained.result.environment
    assert (environment.cpu_count, environment.memory_bytes) == (None, None)
    assert set(trained.series("memory", "swap_bytes")) == {None}


@pytest.mark.parametrize(("ram", "streams"), [(10_000, True), (GB, False)])
def test_where_free_memory_cannot_be_read_large_data_still_streams(
    train, tmp_path, monkeypatch, ram, streams
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RUNNER_DATA", str(tmp_path / "data"))
    monkeypatch.setattr(machine, "available_memory", lambda: None)
    monkeypatch.setattr(machine, "total_memory", lambda: ram)
    make_folder(tmp_path / "pets")
    trained = train("dataset=folder", "dataset.path=pets", "dataset.size=16", "workers=0", "steps=1")
    assert trained.result.status == "ok", trained.result.reason
    assert (trained.metrics.data_bytes == 0) == streams
