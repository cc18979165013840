"""`repeats=auto`: what it repeats, and how it goes on after an interruption."""

import json
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest

from runner.analysis.captions import captions
from runner.analysis.findings import key_findings
from runner.analysis.formats import records
from runner.records.files import write_record
from runner.sweep.auto_repeats import repeat_undecided, to_repeat
from tests.support import command, mlflow_runs, small, stored_results, sweep_folder
from tests.support.stored import compared, store, trial

AUTO = {"repeats": "auto", "max_repeats": 9}


def quiet(speed):
    return lambda run: speed + run % 3


def noisy(speed):
    return lambda run: speed * (0.8, 1, 1.25)[run % 3]


def swept(path, speeds, seeds=(0,)):
    """`speeds` gives, for each batch, the speed of its nth run, or None for a failure."""
    done = Counter()

    def next_run(batch, seed):
        speed = speeds[batch](done[batch])
        done[batch] += 1
        return trial(AUTO | {"batch": batch, "seed": seed}, speed, status="ok" if speed else "oom")

    def launch(trials):
        for number, spec, _ in trials:
            write_record(folder.trial(number).result_file, next_run(spec.batch, spec.seed)[0])

    first = [next_run(batch, seed) for _ in range(3) for batch in speeds for seed in seeds]
    folder = store(path / "s", first, ["batch"])
    repeat_undecided(folder, folder.read(), SimpleNamespace(launch=launch), print)
    assert folder.read().trials == done.total()
    return folder, list(done.values())


def test_only_what_is_undecided_is_repeated_and_only_up_to_the_budget(tmp_path):
    speeds = {1: quiet(1000), 2: quiet(30_000), 3: quiet(1001), 4: noisy(1000), 5: lambda run: None}
    folder, counts = swept(tmp_path, speeds)
    assert counts == [9, 3, 3, 9, 3]
    comparison = compared(folder)
    assert [row["verdict"] for row in records(comparison)] == [None, "faster", "same", "cannot tell", None]
    assert key_findings(comparison)[-1].startswith("Still undecided after max_repeats=9: #3.")
    assert [trial.settings["batch"] for trial in comparison.trials[15:19]] == [1, 4, 4, 1]
    assert to_repeat(folder) == []


def test_the_two_fastest_run_on_until_one_wins(tmp_path):
    speeds = {1: quiet(100), 2: lambda run: 3000 + 150 * (run % 2), 3: lambda run: 3300 + 150 * (run % 2)}
    folder, counts = swept(tmp_path, speeds)
    assert counts == [3, 5, 5]
    assert key_findings(compared(folder))[0].startswith("batch=3 is the fastest")


def test_a_machine_that_slows_later_changes_no_earlier_verdict(tmp_path):
    speeds = {1: lambda run: quiet(1000 if run < 3 else 500)(run), 2: quiet(1000), 3: noisy(700)}
    folder, counts = swept(tmp_path, speeds)
    assert counts == [9, 3, 9]
    comparison = compared(folder)
    assert (records(comparison)[1]["verdict"], records(comparison)[1]["ratio"]) == ("same", pytest.approx(1))
    assert "Each ratio and verdict is of the rounds in which both rows ran." in captions(comparison)


def test_a_row_that_ran_on_while_the_machine_slowed_is_still_the_fastest(tmp_path):
    def slowing(speed):
        return lambda run: speed(run) * (1 if run < 3 else 0.3)

    comparison = compared(
        swept(tmp_path, {1: slowing(quiet(1000)), 2: quiet(800), 3: slowing(noisy(900))})[0]
    )
    assert comparison.rows[1].speed.mean > comparison.rows[0].speed.mean
    assert records(comparison)[1]["verdict"] == "slower"
    assert key_findings(comparison)[0].startswith("batch=1 measured fastest")


def test_a_seed_that_was_added_later_catches_up_within_the_budget(tmp_path):
    trials = [
        trial(AUTO | {"batch": batch, "seed": seed}, noisy(1000)(n))
        for seed, count in ((0, 9), (1, 3))
        for n in range(count)
        for batch in (1, 2)
    ]
    folder = store(tmp_path / "s", trials, ["batch", "seed"])

    def launch(trials):
        for number, *_ in trials:
            write_record(folder.trial(number).result_file, trial()[0])

    repeat_undecided(folder, folder.read(), SimpleNamespace(launch=launch), print)
    assert [[len(own) for own in row.runs] for row in compared(folder).rows] == [[9, 9], [9, 9]]


def test_each_seed_is_repeated(tmp_path):
    folder, _ = swept(tmp_path, {1: quiet(1000), 2: noisy(1000)}, seeds=(0, 1))
    draws = Counter((trial.settings["batch"], trial.settings["seed"]) for trial in compared(folder).trials)
    assert list(draws.values()) == [9] * 4


@pytest.mark.parametrize("left", [7, 10, 13])
def test_a_sweep_that_was_cut_off_anywhere_ends_the_same(tmp_path, left):
    folder, _ = swept(tmp_path, {1: quiet(1000), 2: noisy(1000)})
    for each in folder.trials()[left:]:
        shutil.rmtree(each.path)

    def launch(trials):
        for number, *_ in trials:
            write_record(folder.trial(number).result_file, trial({}, 800 + 400 * (number % 3 > 0))[0])

    repeat_undecided(folder, folder.read(), SimpleNamespace(launch=launch), print)
    assert [len(row.trials) for row in compared(folder).rows] == [9, 9]


@pytest.mark.parametrize("keys", [["batch"], ["batch", "timeout"]])
def test_a_timeout_that_resume_changed_starts_no_new_rows(tmp_path, keys):
    settings = AUTO | {"max_repeats": 4}
    trials = [trial(settings | {"batch": batch}, noisy(1000)(n)) for n in range(3) for batch in (1, 2)]
    folder = store(tmp_path / "s", trials, keys, changes={"timeout": 99})

    def launch(trials):
        assert trials[0].number == 6
        for number, *_ in trials:
            write_record(folder.trial(number).result_file, trial()[0])

    repeat_undecided(folder, folder.read(), SimpleNamespace(launch=launch), print)
    assert [len(row.trials) for row in compared(folder).rows] == [4, 4]


def test_a_fixed_count_is_never_added_to(tmp_path):
    trials = [trial({"batch": batch, "repeats": 3}, noisy(1000)(n)) for n in range(3) for batch in (1, 2)]
    assert to_repeat(store(tmp_path / "s", trials, ["batch"])) == []


@pytest.mark.slow
def test_a_real_sweep_repeats_and_is_resumed_between_two_stages(tmp_path):
    settings = small("batch=8", "stall_timeout=901,902", "repeats=auto", "max_repeats=4", "margin=0")
    done = command(tmp_path, *settings)
    assert done.returncode == 0, done.stderr
    folder = sweep_folder(tmp_path)
    # The work is equal, and no margin allows `same`. So only a false alarm can end it after three repeats.
    is_alarm = "faster" in done.stdout or "slower" in done.stdout
    assert is_alarm or (len(stored_results(tmp_path)) == 8 and "2 more trials follow" in done.stdout)

    for number in range(6):  # With these speeds, no verdict is possible.
        result = json.loads((file := folder / str(number) / "result.json").read_text())
        result["metrics"]["samples_per_second"] = 10 ** (1 + number // 2)
        file.write_text(json.dumps(result))
    for name in ("6", "7"):
        shutil.rmtree(folder / name, ignore_errors=True)

    done = command(tmp_path, "resume")
    assert done.returncode == 0, done.stderr
    assert [result["config"]["stall_timeout"] for result in stored_results(tmp_path)[6:]] == [901, 902]
    assert "Still undecided after max_repeats=4: #1." in done.stdout
    tags = [run.data.tags["speed_verdict"] for run in mlflow_runs(tmp_path)[1]]
    assert Counter(tags) == {"baseline": 4, "cannot tell": 4}
