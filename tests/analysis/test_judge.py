"""The verdicts of a whole sweep, against scipy and in seeded simulations."""

import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks import simulated_sweeps as simulated
from benchmarks.simulated_sweeps import MACHINES, Machine, best_possible, false_alarms, verdicts_of_last
from runner.analysis import columns, formats
from runner.analysis.captions import captions
from runner.analysis.findings import findings, key_findings
from runner.analysis.report.page import render
from runner.analysis.shared_noise import SharedNoise
from runner.analysis.statistics import Difference, log_estimate
from runner.cli.main import main
from tests.support.stored import compared, scored, store, trial

runs = st.lists(st.integers(950, 1050), min_size=3, max_size=4, unique=True)
WOBBLE = np.array([0.95, 1, 1.05])


def verdicts(*speeds, **settings):
    trials = [[simulated.made_up_trial(settings, speed) for speed in own] for own in speeds]
    return list(simulated.compared(trials).speed_verdicts.values())


def stored(path, speeds, **settings):
    trials = [trial({"batch": n + 1, **settings}, speed) for n, own in enumerate(speeds) for speed in own]
    return store(path, trials, ["batch"])


@given(runs, runs, st.floats(0.8, 1.25))
def test_two_settings_get_scipys_tests_of_difference_and_of_equivalence(baseline, speeds, factor):
    speeds, margin = [speed * factor for speed in speeds], np.log(1.05)

    def p_value(shift, side):
        return stats.ttest_ind(
            np.log(speeds) - shift, np.log(baseline), equal_var=False, alternative=side
        ).pvalue

    gap = np.log(stats.gmean(speeds) / stats.gmean(baseline))
    if max(p_value(margin, "less"), p_value(-margin, "greater")) <= 0.04:
        expected = "same"
    elif p_value(0, "two-sided") < 0.04 and abs(gap) > margin:
        expected = "faster" if gap > 0 else "slower"
    else:
        expected = "cannot tell"
    assert verdicts(baseline, speeds) == [expected]


def test_shared_noise_is_that_of_scipys_tukey_test():
    speeds = [np.random.default_rng(count).lognormal(0, 0.05, count) for count in (2, 3, 4)]
    noise = SharedNoise.of(dict(enumerate(log_estimate(own.tolist()) for own in speeds)))
    found = noise.difference(0, 2)
    p_value = stats.studentized_range.sf(abs(found.gap) / found.error * 2**0.5, 3, found.freedom)
    assert p_value == pytest.approx(stats.tukey_hsd(*map(np.log, speeds)).pvalue[0, 2])


def test_shared_noise_finds_what_a_pair_alone_cannot():
    baseline, faster = (WOBBLE * factor for factor in (1, 1.13))
    assert not Difference.of(log_estimate(list(faster)), log_estimate(list(baseline))).is_clear(0.04 / 5)
    assert verdicts(*[baseline] * 5, faster)[-1] == "faster"


def test_a_noisy_setting_neither_borrows_quiet_noise_nor_spoils_it():
    quiet = WOBBLE**0.2
    assert verdicts(quiet, quiet, quiet * 1.08, 1.3 * WOBBLE**5) == ["same", "faster", "cannot tell"]


def test_a_quiet_pair_is_decided_among_noisy_settings():
    quiet = WOBBLE**0.02
    assert verdicts(quiet, quiet * 1.08, quiet, *[WOBBLE**2] * 3)[:2] == ["faster", "same"]


@pytest.mark.parametrize(("count", "verdict"), [(2, "cannot tell"), (3, "faster"), (4, "cannot tell")])
def test_only_three_runs_take_equal_noise_on_trust_and_the_table_says_so(tmp_path, count, verdict):
    quiet, noisy = np.geomspace(0.97, 1.03, count), 1.2 * np.geomspace(0.88, 1.14, count)
    assert stats.ttest_ind(np.log(noisy), np.log(quiet), equal_var=False).pvalue > 0.035
    comparison = compared(stored(tmp_path / "s", [quiet] * 5 + [noisy]))
    assert comparison.speed_verdicts[comparison.rows[-1]] == verdict
    assert ("equally noisy" in " ".join(captions(comparison))) == (verdict == "faster")


def test_a_verdict_that_the_rows_own_noise_supports_has_no_caveat(tmp_path):
    comparison = compared(stored(tmp_path / "s", [WOBBLE] * 5 + [WOBBLE * 1.3]))
    assert comparison.speed_verdicts[comparison.rows[-1]] == "faster"
    assert not comparison.assumes_equal_noise


def test_a_peak_that_warm_trials_copied_counts_once(tmp_path):
    trials = [
        trial({"lr": lr, "seed": seed}, metrics={"peak_memory_bytes": peak}, warm_start=seed > 0)
        for lr, peak in ((1, 20_000_000), (2, 22_000_000))
        for seed in range(3)
    ]
    comparison = compared(store(tmp_path / "s", trials, ["lr", "seed"]))
    assert [row.metric("peak_memory_bytes").count for row in comparison.rows] == [1, 1]
    assert "measured the least memory" in " ".join(findings(comparison))


def test_another_device_shares_no_noise(tmp_path):
    others = [trial({"device": "cuda", "batch": batch}, speed) for batch in range(1, 5) for speed in WOBBLE]
    pair = [trial({"batch": n}, speed) for n, factor in ((1, 1), (2, 1.13)) for speed in WOBBLE * factor]
    assert formats.records(compared(store(tmp_path / "s", pair + others)))[1]["verdict"] == "cannot tell"


@pytest.mark.parametrize(
    ("settings", "flags", "verdict"),
    [({}, [], "same"), ({"margin": 0.01}, [], "faster"), ({"margin": 0.01}, ["margin=0.1"], "same")],
)
def test_the_margin_is_the_sweeps_or_that_given_to_compare(tmp_path, capsys, settings, flags, verdict):
    folder = stored(tmp_path / "s", [[999, 1000, 1001], [1029, 1030, 1031]], **settings)
    assert main(["compare", str(folder.path), "--format", "json", *flags]) == 0
    assert json.loads(capsys.readouterr().out)[1]["verdict"] == verdict


def test_twins_can_be_the_same(tmp_path):
    comparison = compared(*(stored(tmp_path / name, [[999, 1000, 1001]]) for name in "ab"))
    assert key_findings(comparison) == ["The speeds in B are the same as their twins'."]


def over_seeds(path, *accuracies):
    trials = [
        trial({"lr": n + 1, "seed": seed}, 1000 + seed, metrics={"val_accuracy": value, "val_samples": 10**4})
        for n, own in enumerate(accuracies)
        for seed, value in enumerate(own)
    ]
    return store(path / "s", trials, ["lr", "seed"])


LUCK = np.array([0.86, 0.9, 0.94, 0.88])
JITTER = np.array([0, 5e-4, -5e-4, 0])


def test_scores_get_their_verdicts_everywhere(tmp_path, capsys):
    gains = [0, 0.02 + JITTER, -0.02 + JITTER, 0.002 + JITTER, 60 * JITTER]
    folder = over_seeds(tmp_path, *(LUCK + gain for gain in gains))
    comparison, expected = compared(folder), ["better", "worse", "same", "cannot tell"]
    assert stats.ttest_ind(LUCK + gains[1], LUCK).pvalue > 0.3  # Only the pairing can find it.
    assert [row["score_verdict"] for row in formats.records(comparison)] == [None, *expected]
    assert formats.verdict_tags(comparison)[5] == {"speed_verdict": "same", "score_verdict": "better"}
    assert re.findall("<td>(better|worse)</td>", render(comparison, tmp_path)) == expected[:2]
    main(["compare", str(folder.path)])
    assert re.findall(r"% ±\S+ +(\w+(?: tell)?)", capsys.readouterr().out) == ["baseline", *expected]


def test_a_scores_margin_is_a_share_of_its_error(tmp_path):
    comparison = compared(over_seeds(tmp_path, 0.98 + JITTER / 5, 0.99 - JITTER / 5, 0.98 + JITTER / 5))
    assert list(comparison.score_verdicts.values()) == ["better", "same"]


def test_seeds_that_agree_on_one_sample_more_show_nothing(tmp_path):
    comparison = compared(over_seeds(tmp_path, [0.9998] * 3, [0.9999] * 3))
    assert list(comparison.score_verdicts.values()) == ["cannot tell"]


@pytest.mark.parametrize(
    ("task", "name", "verdict"),
    [("classification", "f1", "cannot tell"), ("segmentation", "pixel_accuracy", "better")],
)
def test_a_score_is_as_coarse_as_the_answers_that_it_counts(tmp_path, task, name, verdict):
    trials = []
    for lr, value in ((1, 0.96), (2, 0.98)):
        for seed in range(3):
            monitor = {"name": name, "higher_is_better": True}
            trials.append(
                scored({"loss": 1, name: value}, {"lr": lr, "seed": seed}, task=task, monitor=monitor)
            )
            trials[-1][0].metrics.val_samples = 50
    assert list(compared(store(tmp_path / "s", trials, ["lr"])).score_verdicts.values()) == [verdict]


def rmse(value, settings, **rest):
    return scored({"loss": 1, "rmse": value}, settings, **{"task": "regression"} | rest)


@pytest.mark.parametrize(("gain", "verdict"), [(0.45, "cannot tell"), (0.9, "better")])
def test_the_test_over_folds_allows_for_their_shared_data(tmp_path, gain, verdict):
    first, gaps = np.array([3.0, 4, 6, 5, 2]), gain + np.array([0.3, -0.3, 0.3, -0.3, 0])
    assert stats.ttest_1samp(gaps, 0).pvalue < 0.03
    trials = [
        rmse(value, {"lr": lr, "folds": 5, "dataset.folds": 5, "dataset.fold": fold})
        for lr, own in enumerate([first, first - gaps], 1)
        for fold, value in enumerate(own)
    ]
    assert list(compared(store(tmp_path / "s", trials, ["lr"])).score_verdicts.values()) == [verdict]


@pytest.mark.parametrize(
    "others",
    [
        [rmse(1, {"lr": 2})] * 3,
        [rmse(1, {"lr": 2, "seed": seed}, status="diverged" if seed == 2 else "ok") for seed in range(3)],
        [rmse(1, {"dataset": "other", "seed": seed}) for seed in range(3)],
    ],
    ids=["one seed", "a lost seed", "other data"],
)
def test_a_score_that_cannot_be_compared_has_no_verdict(tmp_path, others):
    baseline = [rmse(5 + seed / 100, {"seed": seed}) for seed in range(3)]
    assert compared(store(tmp_path / "s", baseline + others)).score_verdicts == {}


@given(st.lists(st.floats(0.01, 1), min_size=2, max_size=3))
def test_no_interval_is_absurd(values):
    trials = [simulated.made_up_trial({"seed": seed}, value, value) for seed, value in enumerate(values)]
    (row,) = simulated.compared([trials]).rows
    for column, most in ((columns.SPEED, 25), (columns.ACCURACY, 50)):
        sign, reach = re.search(r"([±÷]?)([\d.]*)[%?]?$", column.text(row)).groups()
        assert not (sign and reach) or float(reach) <= (3 if sign == "÷" else most)


# With three repeats, these can hide a noisy setting. docs/verdicts.md gives their rates.
BEYOND_THREE_REPEATS = [name for name in MACHINES if re.search("15%|down to|setting 9%", name)]


def test_a_short_simulation_has_few_false_alarms_and_finds_a_difference():
    assert false_alarms(Machine(), 3, 400) <= 0.05
    assert false_alarms(MACHINES["Unequal: 5%, and the baseline 15%"], "auto", 100) <= 0.05
    assert verdicts_of_last(Machine(), 3, 400, [1] * 5 + [1.2])[0]["faster"] > 0.92
    assert false_alarms(MACHINES["Unequal: 5%, and the baseline 15%"], 3, 300, unwarned=True) <= 0.05
    assert verdicts_of_last(Machine(), 5, 200, [1] * 5 + [1.2])[0]["faster"] >= 0.95
    assert simulated.score_verdicts(200, 5, [0.005] * 6, 0.01) <= 0.05


def test_the_best_possible_rule_is_the_z_test_where_the_noise_is_equal():
    reach = np.log(1.2) / (0.05 * np.sqrt((1 + 1 / 5) / 2))
    assert best_possible(0.05, 2, 100_000)[1] == pytest.approx(stats.norm.cdf(reach - 1.96), abs=0.001)


@pytest.mark.long
@pytest.mark.parametrize("name", MACHINES)
def test_equal_settings_are_called_different_in_at_most_one_sweep_in_twenty(name):
    assert false_alarms(MACHINES[name], "auto", 500) <= 0.05
    assert false_alarms(MACHINES[name], 5, 2000) <= 0.05
    assert false_alarms(MACHINES[name], 3, 2000, unwarned=True) <= 0.05
    if name not in BEYOND_THREE_REPEATS:
        assert false_alarms(MACHINES[name], 3, 4000) <= 0.05


@pytest.mark.long
def test_settings_that_differ_raise_no_false_alarms_among_the_rest():
    assert false_alarms(Machine([0.1] * 6), 3, 4000, [1, 1, 1, 1, 2, 2]) <= 0.05


@pytest.mark.long
def test_three_repeats_find_a_fifth_more_speed_95_times_in_100():
    assert verdicts_of_last(Machine(), 3, 100_000, [1] * 5 + [1.2])[0]["faster"] >= 0.95
