"""Means over seeds and folds, the ranking by any score, and the table for a paper."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from scipy import stats

from runner.analysis.columns import SPEED, metric_columns, row_labels
from runner.analysis.findings import key_findings
from runner.analysis.formats import records
from runner.analysis.latex import as_latex
from runner.analysis.ranking import find_trial
from runner.analysis.reproduction import reproduce
from runner.analysis.statistics import estimate, fold_estimate, log_estimate
from runner.cli.console import make_console
from runner.cli.table import print_comparison
from runner.errors import RequestError
from runner.records.outputs import SweepFolder
from runner.records.recipe import Published
from runner.records.result import flatten
from tests.support import ROOT
from tests.support.stored import compared, config_of, scored, store, trial

R2 = {"name": "r2", "higher_is_better": True}


def rmse(value, settings=None, **rest):
    return scored({"loss": 1, "rmse": value}, settings, **{"task": "regression"} | rest)


def over_folds(values, **settings):
    """None stands for a fold that diverged."""
    return [
        rmse(
            value or 0.1,
            {"folds": len(values), "dataset.folds": len(values), "dataset.fold": fold, **settings},
            status="ok" if value else "diverged",
        )
        for fold, value in enumerate(values)
    ]


def with_test_score(val, test, settings):
    scores = {"val": {"loss": 1, "accuracy": val}, "test": {"loss": 1, "accuracy": test}}
    return trial(settings, scores=scores)


def test_seeds_are_one_row_and_repeats_do_not_narrow_its_interval(tmp_path):
    values = [3.0, 4.0, 6.5]
    trials = [rmse(value, {"seed": seed}) for _ in range(4) for seed, value in enumerate(values)]
    comparison = compared(store(tmp_path / "s", trials, ["seed"]))
    (row,) = records(comparison)
    expected = stats.t.interval(0.95, 2, np.mean(values), stats.sem(values))
    assert (row["val_rmse_low"], row["val_rmse_high"]) == pytest.approx(expected)
    assert (row["n"], row["seeds"], comparison.keys) == (3, [0, 1, 2], [])
    assert metric_columns(comparison).items() >= {"n": ["3"], "val rmse": ["4.50 ±4.48"]}.items()


def test_the_interval_over_folds_is_nadeau_and_bengios(tmp_path):
    values = [3.0, 4.0, 6.0, 5.0, 2.0]
    (row,) = records(compared(store(tmp_path / "s", over_folds(values), ["dataset.fold"])))
    error = np.sqrt((1 / 5 + 20 / 80) * np.var(values, ddof=1))
    assert (row["val_rmse_low"], row["val_rmse_high"]) == pytest.approx(stats.t.interval(0.95, 4, 4, error))
    assert "dataset.fold" not in row


def test_the_interval_over_folds_covers_where_students_does_not():
    """The true error of least squares on Gaussian data is known exactly, for each training set."""
    random, covered = np.random.default_rng(0), {estimate: 0, fold_estimate: 0}
    for _ in range(600):
        inputs, targets = random.normal(size=(60, 20)), random.normal(size=60)
        errors = []
        for held_out in np.arange(60).reshape(5, 12):
            weights = np.linalg.lstsq(
                np.delete(inputs, held_out, 0), np.delete(targets, held_out), rcond=None
            )[0]
            errors.append(np.mean((inputs[held_out] @ weights - targets[held_out]) ** 2))
        for method in covered:
            low, high = method(errors).interval
            covered[method] += low < 1 + 20 / (48 - 20 - 1) < high
    assert covered[estimate] / 600 < 0.9 < covered[fold_estimate] / 600


def test_a_failed_fold_leaves_no_mean_and_cannot_win(tmp_path):
    trials = [*over_folds([1, None, 1], lr=1), *over_folds([5, 6, 7], lr=2)]
    folder = store(tmp_path / "s", trials, ["lr"])
    comparison = compared(folder)
    assert [(row["val_rmse"], row["n"], row["n_planned"]) for row in records(comparison)] == [
        (None, 2, 3),
        (6, 3, 3),
    ]
    assert metric_columns(comparison)["n"] == ["2/3", "3"]
    assert "lr=1 did not finish every fold, which leaves no mean to show." in key_findings(comparison)
    assert find_trial(folder.path).number == 3


def test_a_fold_that_has_not_run_yet_leaves_no_mean(tmp_path):
    (row,) = compared(store(tmp_path / "s", over_folds([1, 2, 3])[:2])).rows
    assert (row.score, row.is_whole) == (None, False)


def test_with_seeds_and_folds_a_seed_counts_only_with_all_its_folds(tmp_path):
    trials = [*over_folds([1, 3], seed=0), *over_folds([3, 5], seed=1), *over_folds([99, None], seed=2)]
    (row,) = compared(store(tmp_path / "s", trials)).rows
    assert (row.score, row.ok_draws, row.planned_draws) == (fold_estimate([2, 4]), 5, 6)


@pytest.mark.parametrize(
    ("trials", "best"),
    [
        ([rmse(3, {"lr": 1}), rmse(2, {"lr": 2})], 1),
        ([scored({"loss": 1, "r2": lr / 10}, {"lr": lr}, monitor=R2) for lr in (1, 3, 2)], 1),
        ([rmse(1, {"lr": 1}, status="timeout"), rmse(2, {"lr": 2})], 1),
        ([rmse(1, {"lr": 1}, learned=False), rmse(2, {"lr": 2}, learned=True)], 1),
        ([rmse(1, {"lr": 1}, verified=False), rmse(2, {"lr": 2})], 1),
        ([with_test_score(0.8, 0.99, {"lr": 1}), with_test_score(0.9, 0.5, {"lr": 2})], 1),
        # One lucky seed does not win for its setting, and neither do the survivors of one that fails.
        ([rmse(value, {"lr": n // 2, "seed": n % 2}) for n, value in enumerate([1, 9, 4, 3])], 3),
        ([rmse(1, {"seed": 0}), rmse(1, {"seed": 1}, status="diverged"), rmse(2, {"lr": 2})], 2),
    ],
)
def test_the_best_trial(tmp_path, trials, best):
    folder = store(tmp_path / "s", trials)
    assert find_trial(folder.path).path == folder.trial(best).path
    assert find_trial(folder.trial(0).path).number == 0


def test_the_first_releases_sweep_has_a_best_trial():
    (file,) = ROOT.glob("tests/fixtures/format-1/outputs/*/sweep.json")
    results = [
        trial.result for trial in compared(SweepFolder(file.parent)).trials if trial.result.status == "ok"
    ]
    best = max(result.metrics.val_accuracy for result in results)
    assert find_trial(file.parent).read_result().metrics.val_accuracy == best


@pytest.mark.parametrize(
    "other",
    [
        scored({"loss": 1, "mae": 1}, {"lr": 2}, task="regression"),
        rmse(1, {"lr": 2}, task="mine"),
        rmse(1, {"dataset": "other"}),
        rmse(1, {"dataset.target": "area"}),
    ],
)
def test_other_tasks_scores_and_data_are_not_ranked_together(tmp_path, other):
    folder = store(tmp_path / "s", [rmse(5), other])
    assert not any("lowest" in sentence for sentence in key_findings(compared(folder)))
    with pytest.raises(RequestError, match=r"none is the best.*s/0, .*s/1"):
        find_trial(folder.path)


def test_nothing_to_rank_is_a_message(tmp_path):
    with pytest.raises(RequestError, match="no setting that finished"):
        find_trial(store(tmp_path / "s", [trial(status="oom")]).path)


def test_a_row_that_learned_nothing_is_marked(tmp_path):
    comparison = compared(store(tmp_path / "s", [rmse(n, {"lr": n}, learned=False) for n in (1, 2)]))
    assert row_labels(comparison) == ["0?", "1?"]
    assert not any("lowest" in sentence for sentence in key_findings(comparison))


def test_every_asked_for_score_is_in_the_terminal_with_its_part(tmp_path, capsys):
    names = ["rmse", "mae", "r2", "pearson", "spearman", "mine_low"]
    settings = {"metrics": [*names[1:5], {"name": "mine", "_target_": "my.Metric"}]}
    scores = {"loss": 1} | dict.fromkeys([*names, "mape"], 0.5)
    applied = {"task_reason": "'price' holds fractions"}
    result, files = rmse(0.5, settings, applied=applied)
    result.scores = {"val": scores, "test": scores}
    print_comparison(make_console(), compared(store(tmp_path / "s", [(result, files)])))
    text = capsys.readouterr().out
    assert all(f"{part} {name}" in text for part in ("val", "test") for name in names)
    assert "mape" not in text
    assert "task=auto chose regression: 'price' holds fractions." in text
    assert max(map(cell_len, text.splitlines())) <= 80


@given(st.lists(st.floats(1e-3, 1e9), min_size=2, max_size=6))
def test_a_speeds_interval_is_scipys_for_the_logarithms(speeds):
    found, logs = log_estimate(speeds), np.log(speeds)
    assert found.mean == pytest.approx(stats.gmean(speeds))
    reach = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    assert np.log(found.interval) == pytest.approx([logs.mean() - reach, logs.mean() + reach], abs=1e-6)


@pytest.mark.parametrize(
    ("speeds", "text"), [((950, 1050), "999 \N{MULTIPLICATION SIGN}/÷1.9"), ((700, 1300), "954 ±?")]
)
def test_a_wide_interval_is_a_factor_and_a_useless_one_a_mark(tmp_path, speeds, text):
    (row,) = compared(store(tmp_path / "s", [trial({}, speed) for speed in speeds])).rows
    assert SPEED.text(row) == text


def test_latex(tmp_path):
    trials = [
        with_test_score(val + seed / 100, test, {"model": model, "seed": seed})
        for model, val, test in (("[a_b]&50%", 0.8, 0.99), (r"\x{$#~^", 0.9, 0.5))
        for seed in range(3)
    ]
    lines = as_latex(compared(store(tmp_path / "s", trials, ["model", "seed"]))).splitlines()
    assert lines[4:10] == [
        r"\begin{tabular}{lrrrrr}",
        r"\toprule",
        r"model & n & val accuracy & test accuracy & samples/s & memory \\",
        r"\midrule",
        r"{[}a\_b{]}\&50\% & 3 & 81.0\% $\pm$2.5 & 99.0\% $\pm$0.0 & 1,000 & 50.0 MB \\",
        r"\textbackslash{}x\{\$\#\textasciitilde{}\textasciicircum{} & 3 & \textbf{91.0\% $\pm$2.5} & "
        r"50.0\% $\pm$0.0 & 1,000 & 50.0 MB \\",
    ]
    assert r"means of 3 seeds, with Student's 95\% interval" in lines[3]


@pytest.mark.parametrize(
    ("prescribed", "values", "where", "verdict"),
    [
        ([0, 1, 2], [2, 3, 7], {}, "matches"),
        ([0], [2, 3, 7], {}, "matches"),
        ([0, 1, 2], [4, 4, 7], {}, "differs"),
        ([0, 1, 2], [4, 4, None], {}, "not comparable"),
        ([0, 1, 2], [9, 4, 9], {"seed": 1}, "matches"),
    ],
)
def test_a_recipe_judges_the_mean_over_seeds_of_any_score(tmp_path, prescribed, values, where, verdict):
    reference = {"metric": "val_rmse", "value": 4, "tolerance": 0.1, "where": where, "because": "so"}
    trials = [rmse(v, {"seed": seed}, status="ok" if v else "diverged") for seed, v in enumerate(values)]
    protocol = [flatten(config_of({"seed": seed})) for seed in prescribed]
    published = Published(source="A paper", references=[reference])
    found = reproduce("mine", published, protocol, compared(store(tmp_path / "s", trials, ["seed"])))
    assert (found.verdict, [check.verdict for check in found.checks]) == (verdict, [verdict])
    assert "Only" not in found.why
