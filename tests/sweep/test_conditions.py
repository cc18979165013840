"""Warnings about the machine, with stand-ins for the Mac's commands on PATH."""

import os
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from runner.records.files import write_record
from runner.records.outputs import TrialFolder
from runner.records.result import Result
from runner.sweep.conclusion import conclude
from runner.sweep.conditions import Conditions, staying_awake

CALM = {
    "-g com.apple.system.thermalpressurelevel": "com.apple.system.thermalpressurelevel 0",
    "-g therm": "Note: No thermal warning level has been recorded\n\tCPU_Speed_Limit \t= 100",
    "-g batt": "Now drawing from 'AC Power'\n -InternalBattery-0 (id=1)\t80%; charging",
    "-g": " standby              1\n lowpowermode         0",
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # where other sweeps would show
    monkeypatch.setattr(psutil, "sensors_battery", lambda: None)
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(used=900e6))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=8e9))

    def install(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return install


def answering(install, changes):
    cases = "".join(f'"{arguments}") echo "{text}";;\n' for arguments, text in (CALM | changes).items())
    for name in ("pmset", "notifyutil"):
        install(name, f'case "$*" in\n{cases}esac')


@pytest.mark.parametrize(
    ("arguments", "text", "warning"),
    [
        ("-g com.apple.system.thermalpressurelevel", "com.apple.system.thermalpressurelevel 2", "thermal"),
        ("-g therm", "\tCPU_Speed_Limit \t= 70", "throttled"),
        ("-g batt", "Now drawing from 'Battery Power'\n 80%; discharging", "battery"),
        ("-g", " lowpowermode         1", "Low Power Mode"),
    ],
)
def test_a_bad_sign_at_any_time_gives_one_warning(install, arguments, text, warning):
    answering(install, {})
    conditions = Conditions(Path("sweep"))
    assert conditions.warnings() == []
    answering(install, {arguments: text})
    conditions.warnings()
    answering(install, {})
    (sentence,) = conditions.warnings()
    assert warning in sentence


def test_a_probe_that_fails_is_passed_over(install):
    install("pmset", "printf '\\377'; exit 1")
    install("notifyutil", "kill -9 $$")
    assert Conditions(Path("sweep")).warnings() == []


@pytest.mark.parametrize("error", [RuntimeError, OSError, NotImplementedError, psutil.AccessDenied])
@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("swap_memory", "swap"),
        ("virtual_memory", "free memory"),
        ("sensors_battery", "battery"),
        ("cpu_count", "core count"),
    ],
)
def test_a_reading_that_fails_is_named_and_costs_no_result(
    install, monkeypatch, tmp_path, query, name, error
):
    def fail():
        raise error

    answering(install, {})
    monkeypatch.setattr(psutil, query, fail)
    folder = TrialFolder(tmp_path)
    write_record(folder.draft_file, Result(status="ok", config={}))
    result = conclude(folder, {}, ("killed", ""), Conditions(Path("sweep")))
    (warning,) = result.warnings
    assert f"would not report: {name}." in warning
    assert (result.status, result.metrics.swap_growth_bytes) == ("ok", None if name == "swap" else 0)


@pytest.mark.parametrize(
    ("status", "cause", "concluded"),
    [
        ("ok", "Caused GPU Hang Error", "error"),
        ("ok", "Insufficient Memory", "oom"),
        ("error", "Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)", "oom"),
    ],
)
def test_a_command_buffer_that_failed_in_the_log(tmp_path, status, cause, concluded):
    folder = TrialFolder(tmp_path)
    write_record(folder.draft_file, Result(status=status, config={}))
    folder.log_file.write_text(f"Error: command buffer exited with error status.\n\tError: {cause}\n")
    assert conclude(folder, {}, ("killed", "")).status == concluded


def test_sleep_and_swap_are_noticed(install, monkeypatch):
    answering(install, {})
    conditions, now = Conditions(Path("sweep")), time.time
    monkeypatch.setattr(time, "time", lambda: now() + 600)
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(used=2400e6))
    slept, swapped = conditions.warnings()
    assert "slept for 600 s" in slept
    assert "swapped 1.50 GB" in swapped


def test_the_mac_is_kept_awake_for_the_sweep_only(install, tmp_path):
    os.mkfifo(tmp_path / "said")
    install("caffeinate", f'echo "$$ $*" > {tmp_path}/said; exec sleep 600')
    with staying_awake():
        pid, *arguments = (tmp_path / "said").read_text().split()
        assert arguments == ["-i", "-w", str(os.getpid())]
        assert psutil.pid_exists(int(pid))
    assert not psutil.pid_exists(int(pid))
