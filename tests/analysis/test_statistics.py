"""Intervals, verdicts, the slowdown flag and class scores, against independent references and simulation."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import classification_report

from runner.analysis.classes import class_scores
from runner.analysis.slowdown import Window, slowdown
from runner.analysis.statistics import estimate, verdict
from runner.records.result import Confusion

speeds = st.lists(st.integers(100, 200), min_size=2, max_size=8, unique=True)


def judge(speed, baseline):
    return verdict(estimate(list(speed)), estimate(list(baseline)))


@given(speeds)
def test_interval_is_scipys(values):
    expected = stats.t.interval(0.95, len(values) - 1, np.mean(values), stats.sem(values))
    assert estimate(values).interval == pytest.approx(expected)


@given(speeds, speeds, st.integers(-80, 80))
def test_verdict_is_scipys_welch_test(values, baseline, shift):
    values = [value + shift for value in values]
    test = stats.ttest_ind(values, baseline, equal_var=False)
    expected = "cannot tell" if test.pvalue >= 0.05 else "faster" if test.statistic > 0 else "slower"
    assert judge(values, baseline) == expected


def test_one_process_gives_no_interval_and_no_verdict():
    assert estimate([5.0]).interval is None
    assert judge([500], [1, 2, 3]) is None
    assert judge([1, 2, 3], [500]) is None


def test_values_without_spread():
    assert judge([7, 7], [7, 7]) == "cannot tell"
    assert judge([8, 8], [7, 7]) == "faster"


@pytest.mark.parametrize(
    ("repeats", "noise", "least", "most"),
    [
        (2, 0.03, 0.015, 0.05),  # Welch's test errs on the safe side with so few.
        (3, 0.03, 0.025, 0.055),
        (5, 0.03, 0.035, 0.06),
        (10, 0.03, 0.04, 0.06),
        (5, 0.12, 0.04, 0.07),  # One side is four times as noisy.
    ],
)
def test_equal_settings_are_called_different_about_one_time_in_twenty(repeats, noise, least, most):
    random, sweeps = np.random.default_rng(0), 4000
    first, second = (random.normal(1000, 1000 * spread, (sweeps, repeats)) for spread in (0.03, noise))
    verdicts = Counter(map(judge, first.tolist(), second.tolist()))
    assert least < 1 - verdicts["cannot tell"] / sweeps < most


def test_a_real_difference_is_found():
    random = np.random.default_rng(0)
    quick, slow = (random.normal(mean, 30, (1000, 3)).tolist() for mean in (1150, 1000))
    verdicts = Counter(map(judge, quick, slow))
    assert verdicts["faster"] > 900
    assert verdicts["slower"] == 0


def test_interval_holds_the_true_mean_95_times_in_100():
    intervals = [estimate(row).interval for row in np.random.default_rng(0).normal(9, 1, (4000, 3)).tolist()]
    assert np.mean([low < 9 < high for low, high in intervals]) == pytest.approx(0.95, abs=0.01)


def windows(step_seconds):
    return [Window(10, 640, 10 * seconds) for seconds in step_seconds]


def jittery(random, count, spread=0.05):
    """Step times with noise that lingers from window to window, and a stall now and then."""
    noise = [random.normal(0, spread)]
    for shock in random.normal(0, spread * 0.75**0.5, count - 1):
        noise.append(0.5 * noise[-1] + shock)
    return 0.05 * np.exp(noise) * np.where(random.random(count) < 0.05, 2, 1)


@pytest.mark.parametrize("count", [12, 30, 120])
def test_healthy_trials_are_rarely_flagged(count):
    random = np.random.default_rng(0)
    assert sum(slowdown(windows(jittery(random, count))) is not None for _ in range(500)) <= 15


def test_throttling_is_flagged_with_its_size():
    random = np.random.default_rng(0)
    throttle = np.where(np.arange(60) < 30, 1, 1 / 0.7)
    drops = [slowdown(windows(jittery(random, 60) * throttle)) for _ in range(200)]
    assert sum(drop is not None for drop in drops) >= 195
    assert np.median([drop for drop in drops if drop]) == pytest.approx(0.3, abs=0.02)


def test_a_gradual_slowdown_is_flagged_and_a_speed_up_is_not():
    assert slowdown(windows(np.linspace(0.05, 0.07, 60))) == pytest.approx(0.2, abs=0.03)
    assert slowdown(windows(np.linspace(0.07, 0.05, 60))) is None


def test_short_last_batches_are_no_slowdown():
    full = [Window(10, 640, 0.5)] * 20
    assert slowdown(full + [Window(10, 30, 0.5)] * 20) is None  # bound by launches: fewer samples/s
    assert slowdown([Window(100, 640, 0.5)] * 20 + full) is None  # bound by compute: more steps/s


def test_a_brief_trial_is_not_judged():
    assert slowdown(windows([0.005] * 10 + [0.01] * 10)) is None
    assert slowdown(windows([1, 1, 1, 2, 2])) is None


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=30))
def test_class_scores_are_scikit_learns(pairs):
    names, counts = list("abcde"), [(*pair, count) for pair, count in Counter(pairs).items()]
    truths, guesses = zip(*pairs, strict=True)
    expected = classification_report(
        truths, guesses, labels=range(5), target_names=names, output_dict=True, zero_division=np.nan
    )
    for score in class_scores(Confusion(classes=names, counts=counts)):
        ours = np.array([score.precision, score.recall, score.f1, score.support], dtype=float)
        theirs = [expected[score.name][name] for name in ("precision", "recall", "f1-score", "support")]
        np.testing.assert_allclose(ours, theirs)
