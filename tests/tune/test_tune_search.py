"""`tune`'s search and its budget, on made-up machines whose whole grid is known."""

import itertools
from dataclasses import replace

import pytest

from runner.records.tuning import Setting, Space
from runner.tune.budget import Budget
from runner.tune.evidence import Evidence, Probe
from tests.support.tune_machine import ACTIVATIONS, EVERYTHING, GRID_36, PRECISIONS, Machine, grid

DIVISORS = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 96]
EFFECTIVE_96 = Space(DIVISORS, DIVISORS, PRECISIONS, ACTIVATIONS, effective_batch=96)


def share_of_best(machine, space, evidence):
    return machine.speed(evidence.winner.setting) / max(map(machine.speed, grid(space)))


@pytest.mark.parametrize("space", [GRID_36, EFFECTIVE_96, EVERYTHING], ids=["36", "effective", "all"])
def test_nearly_always_near_the_best_in_a_third_of_the_trials(space):
    near = few = 0
    for seed in range(40):
        machine = Machine.drawn(seed)
        evidence = machine.search(space)
        near += share_of_best(machine, space, evidence) >= 0.95
        few += len(machine.ran) <= len(grid(space)) / 3
        assert evidence.largest.setting.batch == max(s.batch for s in grid(space) if machine.speed(s))
        assert (evidence.winner.setting, True) in machine.ran
        assert len(set(machine.ran)) == len(machine.ran)
        assert {setting for setting, _ in machine.ran} <= set(grid(space))
    assert min(near, few) >= 38


def test_batch_times_accumulation_is_the_effective_batch():
    machine = Machine()
    machine.search(EFFECTIVE_96)
    assert {setting.batch * setting.accumulation for setting, _ in machine.ran} == {96}


def test_the_front_is_what_nothing_beats():
    for seed in range(20):
        evidence = Machine.drawn(seed).search(EVERYTHING)
        fitting = evidence.fitting()
        beaten = {
            a for a, b in itertools.permutations(fitting, 2) if b.speed > a.speed and b.memory <= a.memory
        }
        assert evidence.front() == sorted(set(fitting) - beaten, key=lambda probe: probe.memory)


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({"pass_time": 200}, (512, "bf16", "disk")),
        ({"cache_batch": 8, "pass_time": 1}, (16, "bf16", "keep")),
        (
            {"times": {"bf16": 20, "fp16": 50, "recompute": 1.3, "disk": 1.3, "both": 1.4}},
            (32, "fp32", "keep"),
        ),
        ({"per_sample": 5000}, (1, "bf16", "disk")),
    ],
    ids=["bound by launches", "small caches", "emulated halves", "one sample barely fits"],
)
def test_kinds_of_machine(machine, expected):
    machine, space = Machine(**machine), replace(EVERYTHING, accumulations=[1])
    evidence = machine.search(space)
    best = max(grid(space), key=machine.speed)
    assert (best.batch, *best.mode) == expected
    assert share_of_best(machine, space, evidence) >= 0.97


def test_a_fixed_batch_that_fits_only_with_thrift():
    space = replace(EVERYTHING, batches=[256], accumulations=[1])
    assert Machine().search(space).winner.setting == (256, 1, "bf16", "disk")


@pytest.mark.parametrize(("bytes_per_second", "is_tried"), [(10e9, True), (200e9, False)])
def test_host_is_tried_where_the_link_could_keep_up(bytes_per_second, is_tried):
    class Gpu(Machine):
        def speed(self, setting):
            return super().speed(setting) * bytes_per_second / 55e6

    times, sizes = {"recompute": 1.35, "host": 1.05}, {"recompute": 0.2, "host": 0.2}
    machine = Gpu(pass_time=200, per_sample=400, room=20_000, times=times, sizes=sizes)
    space = Space([32, 64, 128], [1], ["fp32"], ["keep", "recompute", "host"])
    evidence = machine.search(space)
    assert evidence.winner.setting.activations == ("host" if is_tried else "recompute")


def test_no_batch_is_larger_than_the_training_set():
    machine = Machine(room=1e6, train_samples=200)
    assert machine.search(EVERYTHING).largest.setting.batch == 192
    assert max(setting.batch * setting.accumulation for setting, _ in machine.ran) <= 200


def test_a_batch_is_called_too_large_only_if_thrift_was_tried():
    evidence = Machine(per_sample=100).search(GRID_36)
    assert evidence.largest.setting.batch == 64
    assert evidence.too_large(GRID_36.batches).setting == (128, 1, "bf16", "disk")
    hurried = Machine(fails=lambda setting, _: setting.activations != "keep" and "skipped")
    assert hurried.search(replace(GRID_36, precisions=["fp32"])).too_large(GRID_36.batches) is None


def test_where_nothing_fits_there_is_no_winner():
    evidence = Machine(fixed=600).search(EVERYTHING)
    assert (evidence.winner, evidence.largest, evidence.front()) == (None, None, [])


@pytest.mark.parametrize("precisions", [PRECISIONS, ["bf16"]])
def test_a_broken_model_is_tried_once(precisions):
    machine = Machine(fails=lambda *_: "error")
    machine.search(replace(EVERYTHING, precisions=precisions))
    assert len(machine.ran) == 1


@pytest.mark.parametrize("status", ["error", "diverged", "timeout", "unsupported"])
@pytest.mark.parametrize("value", ["bf16", "disk"])
def test_a_value_that_fails_is_not_tried_again(status, value):
    machine = Machine(pass_time=200, fails=lambda setting, _: status if value in setting else None)
    assert value not in machine.search(EVERYTHING).winner.setting
    assert sum(value in setting for setting, _ in machine.ran) == 1


def test_a_leader_that_fails_the_longer_run_gives_way():
    first = Machine().search(EVERYTHING).winner.setting
    machine = Machine(fails=lambda setting, is_confirmation: is_confirmation and setting == first and "oom")
    evidence = machine.search(EVERYTHING)
    assert (first, True) in machine.ran
    assert evidence.winner.setting != first
    assert first not in [probe.setting for probe in evidence.front()]


def test_a_lucky_probe_does_not_win():
    class Lucky(Machine):
        def run(self, setting, is_confirmation):
            probe = super().run(setting, is_confirmation)
            is_lucky = setting == (16, 1, "fp32", "keep") and not is_confirmation
            return replace(probe, speed=3 * probe.speed) if is_lucky else probe

    machine = Lucky()
    assert machine.search(GRID_36).winner.setting.precision == "bf16"
    assert ((16, 1, "fp32", "keep"), True) in machine.ran


@pytest.mark.parametrize("seconds", [20, 60, 180])
@pytest.mark.parametrize("seconds_per_sample", [1e-5, 1e-3, 0.02])
def test_the_search_keeps_its_budget_and_still_confirms(seconds, seconds_per_sample):
    now, evidence, machine = [3.0], Evidence(), Machine(room=5000)
    budget = Budget(seconds, 0, evidence, lambda: now[0])

    def run(setting, is_confirmation):
        if not (allowance := budget.allow(setting, is_confirmation)):
            return Probe(setting, "skipped")
        probe = machine.run(setting, is_confirmation)
        speed = probe.speed / seconds_per_sample
        step = setting.batch * setting.accumulation / speed if probe.fits else 0
        took = 1 + probe.fits * (max(allowance.timed_seconds, step) + 2 * step)
        now[0] += min(took, allowance.timeout)
        if took > allowance.timeout:
            return Probe(setting, "timeout")
        return replace(probe, speed=speed, overhead_seconds=1)

    machine.search(EVERYTHING, evidence, run)
    assert evidence.winner
    assert now[0] <= seconds


def test_a_long_download_costs_at_most_a_quarter_of_the_budget():
    allowance = Budget(100, 0, Evidence(), lambda: 500).allow(Setting(8, 1, "fp32", "keep"), False)
    assert allowance.timeout == 75 / 2
