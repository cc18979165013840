"""The local launcher, with several trials at once."""

import os
import signal
from collections import Counter
from contextlib import ExitStack

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runner.config.plan import PlannedTrial
from runner.records.outputs import SweepFolder
from runner.sweep.launchers import local
from runner.sweep.slot import Slots
from runner.sweep.trial_runner import TrialRunner
from tests.support import (
    command,
    is_running,
    mlflow_runs,
    small,
    spec_of,
    start,
    stored_results,
    sweep_folder,
    wait_until,
)
from tests.support.gated import gate
from tests.support.planted_models import Linear


@given(st.integers(1, 4), st.lists(st.integers(-3, 5), max_size=20))
def test_no_gpu_is_shared_while_another_is_free_and_all_sharing_is_marked(count, moves):
    gpus = [f"GPU-{index}" for index in range(count)]
    pool, running, slots, met = Slots(gpus), [], [], set()
    for move in moves:
        if move < 0 and running:
            running.pop(move % len(running))[1].close()
            continue
        busy = {slot.gpus[0] for slot, _ in running}
        stay = ExitStack()
        slots.append(slot := stay.enter_context(pool.take("auto", 1)))
        assert slot.gpus[0] not in busy or busy == set(gpus)
        running.append((slot, stay))
        load = Counter(slot.gpus[0] for slot, _ in running)
        met |= {slot for slot, _ in running if load[slot.gpus[0]] > 1}
    assert {slot for slot in slots if slot.is_shared} == met


def test_named_devices_and_trials_of_several_processes():
    pool = Slots(["4", "5", "6"])
    wishes = (("cuda:1", 1), ("cuda", 2), ("cpu", 1), ("cuda:1", 1))
    with ExitStack() as stay:
        slots = [stay.enter_context(pool.take(*wish)) for wish in wishes]
    assert [slot.environment for slot in slots] == [{}, {"CUDA_VISIBLE_DEVICES": "4,6"}, {}, {}]
    assert [slot.is_shared for slot in slots] == [True, False, False, True]


@pytest.mark.parametrize(
    ("visible", "seen_by_torch", "gpus"),
    [
        (None, [0, 1], ["0", "1"]),
        (None, [1], ["1"]),
        ("4, 7,99", [0, 1], ["4", "7"]),
        ("MIG-a,MIG-b,MIG-c", [0], ["MIG-a", "MIG-b", "MIG-c"]),
        ("MIG-a,MIG-b", [], []),
    ],
    ids=["all", "the first is too old", "one does not exist", "MIG slices", "no CUDA"],
)
def test_every_usable_gpu_or_mig_slice_is_found(monkeypatch, visible, seen_by_torch, gpus):
    def missing(names, children):
        return {name: "missing" for name in names if int(name.partition(":")[2]) not in seen_by_torch}

    monkeypatch.setattr(local.preflight, "missing_devices", missing)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert local.find_gpus(None) == gpus


def tells_its_gpu():
    print(f"visible={os.environ['CUDA_VISIBLE_DEVICES']};")
    return Linear()


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="its GPUs are made up")
def test_each_trials_process_sees_only_its_gpu(tmp_path, monkeypatch, children):
    monkeypatch.setattr(local, "find_gpus", lambda children: ["4", "7"])
    model = ("model=lenet", "model._target_=tests.sweep.launchers.test_local.tells_its_gpu")
    spec, folder = spec_of(*small(*model, "device=auto", "parallel=2")), SweepFolder(tmp_path)
    local.LocalLauncher(2, TrialRunner(folder, children)).launch([PlannedTrial(n, spec) for n in range(3)])
    results = [trial.read_result() for trial in folder.trials()]
    assert sorted(result.gpus for result in results[:2]) == [["4"], ["7"]]
    for trial, result in zip(folder.trials(), results, strict=True):
        assert (result.status, result.shared_device) == ("ok", False)
        assert f"visible={result.gpus[0]};" in trial.log_file.read_text()


@pytest.mark.slow
@pytest.mark.cuda
def test_real_gpus_are_shared_only_if_there_are_too_few(tmp_path):
    assert command(tmp_path, *small("device=cuda", "parallel=2", "seed=0,1")).returncode == 0
    results, has_one = stored_results(tmp_path), torch.cuda.device_count() == 1
    assert [result["shared_device"] for result in results] == [has_one] * 2
    assert (results[0]["gpus"] == results[1]["gpus"]) == has_one


@pytest.mark.slow
def test_two_run_at_once_stop_together_and_resume_to_the_same_weights(tmp_path, train):
    sweep = small("parallel=2", "seed=0,1,2", "epochs=40", *gate(tmp_path))
    with start(tmp_path, *sweep) as process:
        try:
            wait_until(lambda: len(list(tmp_path.glob("reached-*"))) == 2)
            descendants = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(signal.SIGINT)
            stdout, stderr = process.communicate(timeout=120)
        finally:
            process.kill()
    wait_until(lambda: not any(map(is_running, descendants)))
    assert (process.returncode, stderr) == (130, "")
    assert [(r["status"], r["shared_device"]) for r in stored_results(tmp_path)] == [
        ("interrupted", True)
    ] * 2
    assert "#0: It shared its device" in stdout

    (tmp_path / "open").touch()
    assert command(tmp_path, "resume", "parallel=1").returncode == 0
    marks = [(len(r["resumed_at_steps"]), r["shared_device"]) for r in stored_results(tmp_path)]
    assert marks == [(1, True), (1, True), (0, False)]
    weights = torch.load(sweep_folder(tmp_path) / "1/checkpoint.pt", weights_only=True)
    torch.testing.assert_close(weights, train("seed=1", "epochs=40").weights, rtol=0, atol=0)
    assert [run.info.status for run in mlflow_runs(tmp_path)[1]] == ["FINISHED"] * 3
