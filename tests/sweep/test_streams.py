import os
import random
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from runner.config.plan import PlannedTrial
from runner.errors import STOP_SIGNAL, RequestError, warn
from runner.records.outputs import SweepFolder, TrialFolder
from runner.records.result import SearchRecord
from runner.sweep import streams
from runner.sweep.execute import new_sweep
from runner.sweep.launchers.local import LocalLauncher
from runner.sweep.trial_runner import TrialRunner
from runner.trial import streams as turns
from runner.trial.trial import Trial
from tests.support import command, planted, small, spec_of, stored_results, wait_until

# Dropout, augmentation and mixup draw from every generator that a trial has.
NOISY = ("model.dropout=0.2", "augment=crop_flip", "mixup=0.2", "epochs=2")
SETTINGS = [("seed=1",), ("seed=2", "lr=0.01"), ("seed=1", "batch=16", "optimizer=sgd", "epochs=3")]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("mps", marks=pytest.mark.mps)]


def curves(folder):
    return [(e.kind, e.step, e.values["loss"]) for e in folder.read_history() if e.kind in ("train", "val")]


def trials_in(path, settings, *common):
    trials = []
    for number, overrides in enumerate(settings):
        (path / str(number)).mkdir(parents=True, exist_ok=True)
        trials.append(Trial(spec_of(*small(*common, *overrides)), TrialFolder(path / str(number))))
    return trials


@pytest.fixture
def short_turns(monkeypatch):
    monkeypatch.setattr(turns, "_TURN_SECONDS", 0)


def assert_same_as_alone(tmp_path, settings, *common):
    alone, together = (trials_in(tmp_path / name, settings, *common) for name in ("alone", "together"))
    for trial in alone:
        assert trial.run().status == "ok", trial.result.reason
    turns.train_side_by_side(together)
    assert len({repr(curves(trial.folder)) for trial in alone}) == len(settings)
    for one, other in zip(alone, together, strict=True):
        assert other.result.status == "ok", other.result.reason
        assert curves(other.folder) == curves(one.folder)
        assert (other.result.scores, other.result.best) == (one.result.scores, one.result.best)
        assert other.result.applied == one.result.applied
        weights = (torch.load(trial.folder.checkpoint_file) for trial in (one, other))
        torch.testing.assert_close(*weights, rtol=0, atol=0)
    return together


@pytest.mark.parametrize("device", DEVICES)
def test_each_trial_learns_what_it_would_alone_and_reports_no_speed(tmp_path, short_turns, device):
    together = assert_same_as_alone(tmp_path, SETTINGS, f"device={device}", *NOISY)
    events = [trial.folder.read_history() for trial in together]
    assert max(own[0].time for own in events) < min(own[-1].time for own in events)
    for trial, own in zip(together, events, strict=True):
        result, figures = trial.result, trial.result.metrics.model_dump(exclude_none=True)
        of_cost = {
            name for name in figures if any(word in name for word in ("second", "_ms", "peak", "flops"))
        }
        assert (of_cost, result.memory_method, result.shared_device) == ({"total_seconds"}, None, True)
        assert not {event.kind for event in own} & {"window", "memory"}
        assert sum("side by side" in warning for warning in result.warnings) == 1
        assert trial.folder.log_file.read_text().count("Training mlp") == 1


@pytest.mark.cuda
@pytest.mark.parametrize(
    "common",
    [
        ("model.hidden=[2048,2048]", *NOISY),
        ("precision=fp16", "ema=0.9", "clip=1", "accumulation=2", *NOISY),
        ("model=simplecnn", "speedups.cudnn_benchmark=false", "precision=bf16", "augment=crop_flip"),
    ],
    ids=["wide", "fp16", "convolutions"],
)
def test_sixteen_graphs_at_once_keep_their_own_random_numbers(tmp_path, monkeypatch, common):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    settings = [(f"seed={seed}", f"tf32={seed % 2 == 1}") for seed in range(16)]
    together = assert_same_as_alone(tmp_path, settings, "device=cuda", *common, "epochs=12")
    assert all(trial.result.applied.speedups["cuda_graph"] for trial in together)


class Meddler:
    """A hook that notes what it draws, and can warn or ask for a stop."""

    def __init__(self, says=None, stops_at=None):
        self.says, self.stops_at = says, stops_at

    def step(self, trial):
        print("drew", random.random(), np.random.rand())
        if self.says:
            warn(self.says)
        if trial.steps == self.stops_at:
            os.kill(os.getpid(), STOP_SIGNAL)


MEDDLER = f"+hooks.mine._target_={__name__}.Meddler"


def test_draws_output_and_warnings_stay_with_their_trial(tmp_path, short_turns, capsys):
    settings = [(f"seed={seed}", f"+hooks.mine.says=number{seed}", f"steps={3 + seed}") for seed in (0, 1)]
    before = warnings.showwarning, signal.getsignal(STOP_SIGNAL), signal.getsignal(signal.SIGCONT)
    together = trials_in(tmp_path / "together", settings, MEDDLER)
    turns.train_side_by_side(together)
    assert (warnings.showwarning, signal.getsignal(STOP_SIGNAL), signal.getsignal(signal.SIGCONT)) == before
    for seed, trial in enumerate(trials_in(tmp_path / "alone", settings, MEDDLER)):
        trial.run()
        logs = capsys.readouterr().out, together[seed].folder.log_file.read_text()
        expected, drawn = ([line for line in log.splitlines() if line.startswith("drew")] for log in logs)
        assert (drawn, len(drawn)) == (expected, 3 + seed)
        assert [each for each in together[seed].result.warnings if "number" in each] == [f"number{seed}"]


@pytest.mark.parametrize("device", DEVICES[:2])
def test_one_signal_stops_them_all_and_each_goes_on_exactly(tmp_path, short_turns, device):
    common = (f"device={device}", *NOISY, MEDDLER)
    stopping = [(*SETTINGS[0], "+hooks.mine.stops_at=3"), SETTINGS[1]]
    stopped = trials_in(tmp_path / "stopped", stopping, *common)
    turns.train_side_by_side(stopped)
    assert [trial.result.status for trial in stopped] == ["interrupted"] * 2
    resumed, whole = (trials_in(tmp_path / name, SETTINGS[:2], *common) for name in ("stopped", "whole"))
    turns.train_side_by_side(resumed[:1])
    for trial in (resumed[1], *whole):
        trial.run()
    for one, other in zip(resumed, whole, strict=True):
        assert one.result.resumed_at_steps
        assert curves(one.folder) == curves(other.folder)
    assert any("began side by side" in warning for warning in resumed[1].result.warnings)


class Exhausted:
    def step(self, trial):
        next(iter(()))


def test_the_pauses_do_not_rename_an_error_of_the_users(tmp_path):
    (trial,) = trials_in(tmp_path, [(f"+hooks.mine._target_={__name__}.Exhausted",)])
    assert "StopIteration" in trial.run().reason
    assert "generator" not in trial.result.reason


def planned(*settings):
    return [PlannedTrial(number, spec_of(*small(*each))) for number, each in enumerate(settings)]


@pytest.mark.parametrize(
    "apart",
    [
        ["timeout=60"],
        ["stop_after=1"],
        ["compile=true"],
        ["isolation=process"],
        ["threads=3"],
        planted("hangs"),
    ],
    ids=" ".join,
)
def test_a_group_ends_at_a_trial_that_cannot_join_it(apart):
    trials = planned([], ["lr=0.1", "model=lenet"], apart, [])
    assert streams.next_group(trials, 16) == trials[:2]
    assert streams.next_group(trials, 1) == trials[:1]
    assert streams.next_group(trials[2:], 16) == trials[2:3]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["streams=17"], "auto, or a whole number from 1 to 16"),
        (["streams=many"], "auto, or a whole number from 1 to 16"),
        (["streams=2", "parallel=2"], "parallel in several. Keep one"),
    ],
)
def test_a_wrong_number_of_streams_is_refused(overrides, message):
    with pytest.raises(RequestError, match=message):
        spec_of(*overrides)


def as_on_a_gpu(result, share=0.01, peak=10**8):
    result.applied.speedups |= {"cuda_graph": True}
    result.environment.device_memory_bytes = 8 * 10**9
    result.metrics.ceiling_share, result.metrics.peak_memory_bytes = share, peak
    return result


def test_auto_is_for_small_trials_that_are_searched_for_a_score(tmp_path):
    result = trials_in(tmp_path, [()])[0].run()
    assert streams.width_after(result) == 1
    assert streams.width_after(as_on_a_gpu(result)) == 16
    assert streams.width_after(as_on_a_gpu(result, peak=5 * 10**8)) == 4
    assert streams.width_after(as_on_a_gpu(result, peak=5 * 10**9)) == 1
    assert streams.width_after(as_on_a_gpu(result, share=0.5)) == 1
    for objective, width in {"accuracy": 16, "max:mine": 16, "speed": 1, "memory": 1, "energy": 1}.items():
        result.config["objective"] = objective
        assert streams.width_after(as_on_a_gpu(result)) == width


def launcher_in(path, children, said, search=None):
    folder, sweep = SweepFolder(path), new_sweep([], [], None, "runner")
    sweep.search = search
    folder.write(sweep)
    return folder, LocalLauncher(1, TrialRunner(folder, children), said.append)


@pytest.mark.parametrize(("search", "expected"), [(None, 0), (SearchRecord(objective="loss"), 2)])
def test_auto_leaves_a_grid_and_a_searchs_first_trial_alone(
    tmp_path, children, monkeypatch, search, expected
):
    monkeypatch.setattr(streams, "width_after", lambda result: 16)
    folder, launcher = launcher_in(tmp_path, children, [], search)
    launcher.launch(planned(["steps=2"], ["steps=3"], ["steps=4"]))
    children.cool()
    shared = [trial.read_result().shared_device for trial in folder.trials()]
    assert (shared[0], sum(shared)) == (False, expected)


def test_a_failure_among_others_is_tried_alone_and_a_divergence_is_not(tmp_path, children):
    folder, launcher = launcher_in(tmp_path, children, said := [])
    settings = [[], ["lr=1e9"], ["+optimizer.bogus=1"]]
    launcher.launch(planned(*(["streams=3", "optimizer=sgd", *each] for each in settings)))
    results = [trial.read_result() for trial in folder.trials()]
    assert [(r.status, r.shared_device) for r in results] == [
        ("ok", True),
        ("diverged", True),
        ("error", False),
    ]
    assert said == ["These did not finish side by side, and are each run again alone: #2."]


def test_a_crash_of_the_shared_process_costs_no_trial(tmp_path, children, monkeypatch):
    folder, launcher = launcher_in(tmp_path, children, said := [])
    started, start = [], children._fresh
    monkeypatch.setattr(children, "_fresh", lambda *given: started.append(start(*given)) or started[-1])
    children._close_warm()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(launcher.launch, planned(*[["streams=2", "epochs=30"]] * 2))
        wait_until(lambda: folder.trial(1).draft_file.exists())
        psutil.Process(started[0].pid).kill()
    running.result()
    results = [trial.read_result() for trial in folder.trials()]
    assert [(r.status, r.metrics.samples_per_second is None) for r in results] == [("ok", False)] * 2
    assert "#0" in said[0]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES[:2])
def test_the_command_ranks_them_by_score_and_says_why_there_is_no_speed(tmp_path, device):
    done = command(tmp_path, *small(f"device={device}", "streams=3", "lr=0.001,0.01,0.03"))
    assert [result["shared_device"] for result in stored_results(tmp_path)] == [True] * 3
    assert " ".join(done.stdout.split()).count("streams=1 measures them") == 1
