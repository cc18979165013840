"""Before and after: twins, and `compare --check`."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from runner.analysis.check import check
from runner.analysis.comparison import Comparison, Row
from runner.analysis.findings import key_findings
from runner.analysis.formats import records
from runner.analysis.stored import Trial
from runner.cli.main import main
from runner.records.result import Monitor
from tests.support.stored import compared, scored, store, trial

NOISE = (0.99, 1, 1.01)


def repeated(settings=None, speed=1000, memory=5e7, accuracy=0.9, **rest):
    return [
        trial(
            settings,
            speed * n,
            metrics={"peak_memory_bytes": int(memory * n), "val_accuracy": accuracy},
            **rest,
        )
        for n in NOISE
    ]


@pytest.fixture
def both(tmp_path):
    return lambda before, after, **fields: (
        store(tmp_path / "a", before),
        store(tmp_path / "b", after, **fields),
    )


def test_each_row_is_judged_against_its_twin(both):
    before = [*repeated({"batch": 8}, 100), *repeated({"batch": 16}, 300), *repeated({"batch": 64}, 750)]
    comparison = compared(*both(before, [*repeated({"batch": 64}, 500), *repeated({"batch": 128}, 900)]))
    slower, lone = records(comparison)[3:]
    assert (slower["twin"], slower["ratio"], slower["verdict"]) == (6, pytest.approx(2 / 3), "slower")
    assert (lone["twin"], lone["ratio"], lone["verdict"]) == (None, None, None)
    assert key_findings(comparison)[:3] == [
        "batch=64 (B) is 1.50x slower than its twin.",
        "No twin in A: #B3.",
        "No twin in B: #A0, #A3.",
    ]


def test_a_setting_that_changed_throughout_leaves_twins_for_the_table_but_not_for_the_check(both):
    before = [*repeated({"batch": 8}, 100), *repeated({"batch": 64}, 800)]
    after = [*repeated({"batch": 64, "compile": True}, 400), *repeated({"batch": 8, "compile": True}, 200)]
    comparison = compared(*both(before, after))
    assert [row["ratio"] for row in records(comparison)[2:]] == pytest.approx([0.5, 2])
    assert "All of B has compile=true" in key_findings(comparison)[0]
    assert check(comparison).headline == "Check failed: nothing could be judged."


def test_the_same_data_in_another_folder_is_a_twin(both):
    before = [*repeated({"dataset.path": "/here/a.csv"}), *repeated({"dataset.path": "/here/b.csv"})]
    after = [*repeated({"dataset.path": "/there/b.csv"}), *repeated({"dataset.path": "/there/c.csv"})]
    assert [row["twin"] for row in records(compared(*both(before, after)))[2:]] == [3, None]


def seeded(*values, first=0):
    return [scored({"loss": 1, "rmse": value}, {"seed": seed}) for seed, value in enumerate(values, first)]


@pytest.mark.parametrize(
    ("before", "after", "status", "said"),
    [
        (repeated(), repeated(), 0, "3 figures judged"),
        (repeated(), repeated(speed=2000, memory=1e7, accuracy=0.99), 0, "3 figures judged"),
        (repeated(), repeated(speed=960, memory=5.2e7, accuracy=0.87), 0, "3 figures judged"),
        (repeated(), repeated(speed=667), 1, "is 1.50x slower"),
        (repeated(), repeated(memory=6e7), 1, "is 1.20x larger"),
        (repeated(), repeated(accuracy=0.8), 1, "is worse: val accuracy 80.0%, against 90.0%"),
        (repeated(), [*repeated(), trial(status="error")], 1, "ended as error"),
        (repeated(), repeated(status="oom"), 1, "ended as oom"),
        (repeated(), repeated(verified=False), 1, "failed the check against the CPU"),
        (repeated(status="oom"), repeated(status="oom"), 1, "nothing could be judged"),
        (repeated(), [*repeated(), trial({"batch": 8})], 0, "Not judged for #B3: no twin"),
        (repeated(), [trial({}, speed) for speed in (400, 800, 1600)], 0, "noise could explain it"),
        ([trial()], [trial({}, 10)], 1, "Not judged for #B0: speed, which needs repeats"),
        ([trial()], [trial()], 1, "nothing could be judged"),
        (repeated(), repeated({"seed": 1}, accuracy=0.5), 0, "the score, which needs several seeds"),
        (seeded(1, 5, 9), seeded(2, 6, 10), 1, "is worse: val rmse 6.00, against 5.00"),
        (seeded(1, 5, 9), seeded(2, 6, 10, first=3), 0, "Run more seeds"),
        (seeded(2, 6, 10), seeded(1, 5, 9), 0, "3 figures judged"),
    ],
)
def test_check(both, capsys, before, after, status, said):
    assert main(["compare", *(str(folder.path) for folder in both(before, after)), "--check"]) == status
    assert said in capsys.readouterr().out


def test_the_margin_and_a_format_for_a_pipe(both, capsys):
    paths = [str(folder.path) for folder in both(repeated(), repeated(speed=850))]
    assert main(["compare", *paths, "--check", "--format", "json"]) == 1
    assert len(json.loads(capsys.readouterr().out)) == 2
    assert main(["compare", *paths, "--check", "margin=0.2"]) == 0
    assert main(["compare", "--margin", "0.2", *paths, "--check"]) == 0
    for wrong in (["--check", "margin=-1"], ["--check", "margin=5%"], ["margin=-1"]):
        assert main(["compare", *paths, *wrong]) == 2
    assert main(["compare", paths[0], "--check"]) == 2


def test_a_sweep_that_was_cut_short_fails(both):
    assert check(compared(*both(repeated(), repeated(), trials=6))).failures == ["Sweep b is not complete."]


def failure_rate(settings, runs, noise, slowdown=1, margin=0.05, checks=400):
    """Each run has its own seed. Speed, memory and score all have log-normal noise."""
    random, failed = np.random.default_rng(0), 0
    monitor = Monitor(name="rmse", higher_is_better=False)

    def made(seed, batch, speed, memory, score):
        metrics = SimpleNamespace(samples_per_second=speed, peak_memory_bytes=memory)
        result = SimpleNamespace(
            status="ok",
            metrics=metrics,
            verified=None,
            memory_is_lower_bound=False,
            task="regression",
            busy=False,
            warm_start=False,
        )
        made = Trial(SimpleNamespace(number=0), result, {"seed": seed, "batch": batch})
        made.scores, made.monitor = {"val_rmse": score}, monitor
        return made

    for _ in range(checks):
        sweeps, rows = [SimpleNamespace(is_complete=True, unreadable=[]) for _ in "AB"], []
        for sweep, letter in zip(sweeps, "AB", strict=True):
            figures = random.lognormal(0, noise, (settings, runs, 3))
            figures[0, :, 0] /= slowdown if letter == "B" else 1
            for batch, own in enumerate(figures.tolist()):
                rows.append(Row.of(sweep, letter, [made(seed, batch, *run) for seed, run in enumerate(own)]))
        failed += not check(Comparison(sweeps, rows, ["batch"]), margin).passed
    return failed / checks


def test_equal_sweeps_rarely_fail_and_a_slower_one_does():
    assert failure_rate(1, 3, noise=0.3) <= 0.05
    assert failure_rate(3, 3, noise=0.1) <= 0.05
    assert failure_rate(3, 3, noise=0.03, slowdown=1.5, checks=100) >= 0.95


@pytest.mark.long
@pytest.mark.parametrize("noise", [0.03, 0.3])
@pytest.mark.parametrize(("settings", "runs"), [(1, 3), (4, 3), (4, 5)])
def test_equal_sweeps_fail_at_most_one_time_in_twenty(settings, runs, noise):
    rate = failure_rate(settings, runs, noise, checks=2000)
    print(f"{rate:.1%}")
    assert rate <= 0.05
