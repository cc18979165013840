"""report.html: what it holds, and that every sweep gets one without ever depending on it."""

import csv
import json
import math
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import runner
from runner.analysis.report import library, page
from runner.analysis.report.layout import Grid, as_grid, plotted_keys, scale_of
from runner.analysis.report.parallel_chart import parallel_chart
from runner.analysis.report.predictions import predictions_by_task
from runner.analysis.report.setting_charts import setting_charts
from runner.analysis.report.trial_charts import curve_charts
from runner.cli.compare import main
from runner.errors import RequestError
from runner.records.files import write_record
from runner.records.result import Event, Monitor, SearchRecord
from runner.spec.objective import OBJECTIVES
from runner.sweep import execute, trial_runner
from tests.analysis import shown_sweeps as sweeps
from tests.support import small, stored_results, sweep_folder
from tests.support.stored import (
    HOSTILE,
    PETS,
    compared,
    grid,
    profile,
    scored,
    store,
    training,
    trial,
)


class Parsed(HTMLParser):
    """A page's tags, links, and the text of each section."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.pieces, self._section = [], [], {"": []}, ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]
        if tag == "section":
            self._section = dict(attributes)["id"]
            self.pieces[self._section] = []

    def handle_data(self, text):
        if self.cdata_elem is None:  # It is neither a script nor a style.
            self.pieces[self._section].append(text)

    def __getitem__(self, section):
        return " ".join(" ".join(self.pieces[section]).split())


def report_of(folder):
    return Parsed(page.render(compared(folder)))


def by_title(panel):
    return {chart.title: chart for chart in panel.charts}


def shown_range(chart):
    axis = chart.layout["yaxis"]
    return [10**end if axis.get("type") == "log" else end for end in axis["range"]]


def test_a_report_has_every_part(tmp_path):
    files = {"events": training(), "confusion": PETS, "profile": profile()}
    trials = [
        trial({"batch": 8}, 100, warnings=["On battery."], **files),
        trial({"batch": 16}, 300, **files),
        trial({"batch": 32}, status="oom", reason="It did not fit."),
    ]
    arguments = ["batch=8,16,32", "data_dir=/my data", "hydra.sweep.dir=taken"]
    report = report_of(store(tmp_path / "s", trials, ["batch"], arguments=arguments))

    assert "batch=16 measured fastest" in report["findings"]
    assert "1 16 300 3.00x 50.0 MB 90.0% 2 oom 32 It did not fit." in report["results"]
    assert "#0: On battery." in report["results"]
    assert all(
        title in report["settings"] for title in ("Samples per second", "Peak memory", "Validation accuracy")
    )
    assert all(title in report["curves"] for title in ("Training loss", "Validation accuracy", "Peak memory"))
    assert "cat 88.9% 80.0% 84.2% 10" in report["task-classification"]
    assert "cat dog eel cat 8 2 dog 5 eel 1 4" in report["task-classification"]
    assert all(part in report["profiles"] for part in ("workers=4", "data 7.00 ms", "fc1", "aten::addmm"))
    assert "CPU Apple M2" in report["machine"]
    assert report["command"].endswith("python -m runner batch=8,16,32 'data_dir=/my data'")
    assert all(link.startswith(("#", "data:")) for link in report.links)


def test_a_report_gives_time_to_target_and_the_other_costs(tmp_path):
    costs = {"time_to_target_seconds": 14.0, "compile_seconds": 12.5, "flops_per_second": 3e12}
    costs |= {"ceiling_share": 0.25, "joules_per_sample": 0.002}
    trials = [trial({"target_accuracy": 0.9}, metrics=costs)]
    report = report_of(store(tmp_path / "s", trials, wall_seconds=61.5))
    assert "mlp reached 90% accuracy in 14.0 s." in report["findings"]
    assert "to target compiling 0 mlp 1,000 1.00x 50.0 MB 90.0% 14.0 s 12.5 s" in report["results"]
    assert "FLOP/s of ceiling J/sample 0 mlp 3.00 T 25.0% 0.00200" in report["efficiency"]
    assert "took 61.5 s in all" in report[""]


@pytest.mark.parametrize(
    ("key", "values", "along"), [("batch", (8, 32), "y"), ("model", "ab", "x")], ids=["lines", "bars"]
)
def test_charts_draw_the_geometric_means_and_their_intervals(tmp_path, key, values, along):
    speeds = dict(zip(values, ([70, 100, 130], [295, 300, 305]), strict=True))
    trials = [trial({key: value}, speeds[value][n]) for n in range(3) for value in speeds]
    (drawn,) = setting_charts(compared(store(tmp_path / "s", trials, [key]))).charts[0].traces
    whiskers = drawn[f"error_{along}"]
    for n, row in enumerate(speeds.values()):
        logs, mean = list(map(math.log, row)), drawn[along][n]
        expected = map(math.exp, stats.t.interval(0.95, 2, math.log(stats.gmean(row)), stats.sem(logs)))
        assert [mean - whiskers["arrayminus"][n], mean + whiskers["array"][n]] == pytest.approx(
            list(expected)
        )


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([0.01, 1e9], "log"),
        ([1e-4, 1e-3, 1e-2], "log"),
        ([8, 16, 32, 64], "log"),
        ([0.1, 0.2, 0.3, 0.4, 0.5], "linear"),
        ([2, 3], "linear"),
        ([0, 1e-4, 1e-2], "counted"),
    ],
)
def test_a_key_gets_the_axis_that_spreads_its_values(tmp_path, values, kind):
    scale = scale_of("lr", sweeps.in_memory(tmp_path, [trial({"lr": lr}) for lr in values], ["lr"]).rows)
    assert (scale.is_log, scale.is_ordinal) == (kind == "log", kind == "counted")


def test_a_large_setting_is_spelled_as_it_was_typed(tmp_path):
    comparison = sweeps.in_memory(tmp_path, [trial({"lr": lr}) for lr in (0.01, 1e9)], ["lr"])
    axis = setting_charts(comparison).charts[0].layout["xaxis"]
    assert (axis["type"], axis["ticktext"]) == ("log", ["0.01", "1e9"])
    assert "1 1e9 1,000" in Parsed(page.render(comparison))["results"]


def test_a_loss_that_ran_away_flattens_no_other(tmp_path):
    """One of them ended `ok`, and the other `diverged`."""
    for chart in curve_charts(sweeps.mixed(tmp_path / "s")).charts:
        low, high = shown_range(chart)
        assert 0.1 < low < 0.2 < 2.3 < high < 4
        assert max(drawn["y"][-1] for drawn in chart.traces) == 1.5e26


def test_a_score_that_grows_a_thousandfold_stays_in_its_charts(tmp_path):
    def learner(lr, bleu):
        events = [Event(kind="val", step=n, time=n, values={"bleu": y}) for n, y in enumerate((0.03, bleu))]
        monitor = Monitor(name="bleu", higher_is_better=True)
        return scored({"loss": 1, "bleu": bleu}, {"lr": lr}, monitor=monitor, events=events)

    comparison = sweeps.in_memory(tmp_path, [learner(1, 0.03), learner(2, 0.04), learner(3, 30)], ["lr"])
    for panel in (curve_charts(comparison), setting_charts(comparison)):
        assert shown_range(by_title(panel)["Validation bleu"])[1] > 30


FLOAT32 = st.floats(allow_nan=False, allow_infinity=False, width=32)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(FLOAT32.map(abs), st.lists(FLOAT32, min_size=1, max_size=3), min_size=1, max_size=3))
def test_any_losses_give_charts_that_show_the_best_rows_result(losses_by_lr):
    trials = [
        scored({"loss": curve[-1]}, {"lr": lr}, events=sweeps.losses(*curve))
        for lr, curve in losses_by_lr.items()
    ]
    comparison = sweeps.in_memory(Path("s"), trials, ["lr"], search=SearchRecord(objective="loss"))
    best = min(curve[-1] for curve in losses_by_lr.values())
    for panel in (curve_charts(comparison), setting_charts(comparison), parallel_chart(comparison)):
        json.dumps([(chart.traces, chart.layout) for chart in panel.charts], allow_nan=False)
        for chart in (chart for chart in panel.charts if "loss" in chart.title):
            low, high = shown_range(chart)
            assert low <= best <= high


def test_the_memory_chart_ends_at_the_tables_figure(tmp_path):
    trials = [
        trial({"batch": batch}, metrics={"peak_memory_bytes": peak}, events=training(memory=peak - 10**6))
        for batch, peak in ((8, 31_000_000), (16, 50_000_000))
    ]
    chart = by_title(curve_charts(sweeps.in_memory(tmp_path, trials, ["batch"])))["Peak memory so far"]
    assert [drawn["y"][-1] for drawn in chart.traces] == [31e6, 50e6]
    assert 25e6 < shown_range(chart)[0] < shown_range(chart)[1] < 55e6


def test_the_first_releases_process_memory_is_shown_only_as_growth(tmp_path):
    charts = by_title(curve_charts(sweeps.SWEEPS["format 1"](tmp_path)))
    (title,) = (title for title in charts if "memory" in title)
    assert title.startswith("Growth")
    assert shown_range(charts[title])[1] < 14.4e6  # The table's peak. The process held 449 MB.


def test_each_of_many_curves_has_a_look_of_its_own(tmp_path):
    trials = [trial({"batch": n}, events=training()) for n in range(1, 25)]
    legend = curve_charts(sweeps.in_memory(tmp_path, trials, ["batch"])).legend
    assert len({(series.colour, series.dash) for series in legend}) == 24


@pytest.mark.parametrize(
    ("axes", "expected"),
    [
        ({"device": ["cpu", "mps"], "batch": [8, 16]}, Grid("batch", "device", [])),
        ({"lr": [1, 2, 3], "model": ["a", "b"], "batch": [8, 16]}, Grid("batch", "lr", ["model"])),
        ({"model": ["a", "b"], "compile": [False, True]}, None),
    ],
)
def test_the_swept_keys_get_their_places_in_the_charts(tmp_path, axes, expected):
    comparison = compared(grid(tmp_path / "s", axes))
    assert as_grid(plotted_keys(comparison), comparison.rows) == expected


def test_a_search_is_drawn_against_each_key_and_as_parallel_coordinates(tmp_path):
    comparison = sweeps.search(tmp_path, 12)
    finished = [trial.result for trial in comparison.trials if trial.result.status == "ok"]
    dots = by_title(setting_charts(comparison))["Peak memory by batch"].traces[0]
    expected = sorted((result.config["batch"], result.metrics.peak_memory_bytes) for result in finished)
    assert list(zip(dots["x"], dots["y"], strict=True)) == expected

    (chart,) = parallel_chart(comparison).charts
    assert chart.layout["xaxis"]["ticktext"] == ["lr (log)", "batch (log)", "precision", "val loss (log)"]
    lines = {drawn["legendgroup"]: drawn for drawn in chart.traces if "legendgroup" in drawn}
    best, rates = (
        min(finished, key=lambda r: r.metrics.val_loss),
        [row.settings["lr"] for row in comparison.rows],
    )
    height = math.log(best.config["lr"] / min(rates)) / math.log(max(rates) / min(rates))
    assert lines["the best"]["y"][::3] == pytest.approx([height, 1])
    assert lines["failed, or marked in the table"]["y"][-1] < 0


@pytest.mark.parametrize("name", OBJECTIVES)
def test_parallel_coordinates_end_at_any_objective_with_the_best_on_top(tmp_path, name):
    objective = OBJECTIVES[name]
    trials = [trial({"lr": n}, metrics={objective.metric: n}) for n in (1, 2)]
    comparison = sweeps.in_memory(tmp_path, trials, ["lr"], search=SearchRecord(objective=name))
    (best,) = (t for t in parallel_chart(comparison).charts[0].traces if t.get("legendgroup") == "the best")
    assert best["y"] == [int(objective.maximises), 1]


def test_inference_has_its_latency_and_no_scores(tmp_path):
    trials = [
        trial({"mode": "inference", "batch": batch}, metrics={"val_accuracy": None, "latency_ms_p50": ms})
        for batch, ms in ((1, 0.5), (32, 4.0))
    ]
    comparison = sweeps.in_memory(tmp_path, trials, ["batch"])
    assert by_title(setting_charts(comparison))["Median latency, in ms"].traces[0]["y"] == [0.5, 4.0]
    report = Parsed(page.render(comparison))
    assert "p50 ms" in report["results"]
    assert "scores" not in report.pieces


def test_the_users_text_stays_text(tmp_path):
    report = Parsed(page.render(sweeps.users_text(tmp_path / "s")))
    assert "img" not in report.tags
    assert report.tags.count("script") == 3 + report.tags.count("figure") - 3 * 6  # Six figures are tables.
    for section in report.pieces.keys() - {"", "parallel", "settings"}:
        assert HOSTILE + sweeps.SCRIPT in report[section], section


def test_folds_show_their_means_and_the_scores_of_both_weights(tmp_path):
    comparison = compared(sweeps.regression(tmp_path / "s"))
    report = Parsed(page.render(comparison))
    margin = stats.t.ppf(0.975, 2) * math.sqrt(1 / 3 + 1 / 2)  # Nadeau and Bengio's, for a deviation of 1.
    assert f"21.0 ±{margin:.1f}" in report["results"]
    assert "task=auto chose regression: price holds numbers." in report["scores"]
    assert "The last weights validation test # lr loss rmse r2 loss rmse r2" in report["scores"]
    assert "in best.pt validation # lr step loss rmse r2 0 0.01 30" in report["scores"]
    assert all(f"{rmse} ±" in report["scores"] for rmse in ("21.0", "25.0", "19.0"))
    whiskers = by_title(setting_charts(comparison))["Validation rmse"].traces[0]["error_y"]
    assert whiskers["array"] == pytest.approx([margin] * 2)
    traces = by_title(curve_charts(comparison))["Validation rmse"].traces
    stars = [(drawn["x"], drawn["y"]) for drawn in traces if drawn["marker"].get("symbol") == "star"]
    assert stars == [([30], [28]), ([30], [18])]


def test_a_regression_shows_its_best_rows_residuals_and_mistakes(tmp_path):
    comparison = compared(sweeps.regression(tmp_path / "s"))
    best, _ = predictions_by_task(comparison)["regression"]
    (scatter,), (against_true, residuals) = best.diagnostics.scatters, best.panels[0].charts
    assert best.row.settings["lr"] == 0.1
    assert against_true.traces[0]["x"] == pytest.approx(scatter.true)
    errors = [true - predicted for true, predicted in zip(scatter.true, scatter.predicted, strict=True)]
    assert residuals.traces[0]["y"] == pytest.approx(errors)
    assert "17 410 338.5 off by 71.5" in Parsed(page.render(comparison))["task-regression"]


def test_damaged_diagnostics_are_named_and_left_out(tmp_path):
    folder = store(tmp_path / "s", [sweeps.classifier()])
    folder.trial(0).diagnostics_file.write_text("{")
    report = report_of(folder)
    assert "diagnostics.json is damaged" in report["results"]
    assert "cat 88.9%" in report["task-classification"]


def test_an_interrupted_sweep_has_one_status_and_the_command_that_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = Parsed(page.render(sweeps.interrupted(tmp_path / "outputs" / "s")))
    assert report["status"] == (
        "The sweep was interrupted: 1 of 4 trials finished, 1 interrupted, 2 without a result. "
        "To go on: python -m runner resume s"
    )
    assert " trials" not in report["findings"]
    assert "in all" not in report[""]


def test_without_plotly_the_tables_remain(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly", None)
    monkeypatch.setattr(page, "packed_plotly", library.packed_plotly.__wrapped__)
    report = report_of(store(tmp_path / "s", [sweeps.classifier()]))
    assert "0 mlp 1,000" in report["results"]
    assert "plotly is not installed" in report["results"]
    assert "cat 88.9%" in report["task-classification"]
    assert report.tags.count("script") == 1


@pytest.fixture
def two_sweeps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mine = store(tmp_path / "outputs" / "mine", [trial({"batch": 8}, profile=profile())])
    mine.trial(0).trace_file.write_text("{}")
    store(tmp_path / "lab", [trial({"batch": 16, "device": "cuda"}, 5000, machine=sweeps.H100)])


@pytest.mark.parametrize("flags", [[], ["--format", "html"], ["--out", "to share/both.html"]])
def test_compare_leaves_a_page_and_says_where(two_sweeps, tmp_path, capsys, flags):
    assert main(["mine", "lab", *flags]) == 0
    output = capsys.readouterr().out
    (file,) = tmp_path.rglob("*.html")
    assert f"Report: {file.relative_to(tmp_path)}\n" in output
    assert ("python -m runner ui mine lab" in output) == (not flags)
    assert ("Trace: outputs/mine/0/profile/trace.json" in output) == (not flags)
    report = Parsed(file.read_text())
    assert "# device batch samples/s" in report["results"]
    assert "B0 cuda 16 5,000" in report["results"]
    assert "NVIDIA H100 (B)" in report["machine"]
    (trace,) = (link for link in report.links if link.endswith("trace.json"))
    assert (file.parent / trace).read_text() == "{}"
    assert "https://ui.perfetto.dev" in report.links


def test_compare_writes_rows_to_a_file(two_sweeps, tmp_path):
    assert main(["mine", "lab", "--out", "both.csv"]) == 0
    with (tmp_path / "both.csv").open(newline="") as file:
        assert [row["batch"] for row in csv.DictReader(file)] == ["8", "16"]


def test_a_page_that_cannot_be_written_is_explained(two_sweeps, tmp_path, capsys):
    with pytest.raises(RequestError, match="Cannot write lab: Is a directory"):
        main(["mine", "--format", "html", "--out", "lab"])
    with pytest.raises(RequestError, match="--out needs a --format"):
        main(["mine", "--out", "both.txt"])
    (tmp_path / "outputs" / "comparisons").touch()
    assert main(["mine", "lab"]) == 0
    assert "Cannot write" in capsys.readouterr().out


def test_a_language_model_has_no_classes(tmp_path):
    metrics = {"val_accuracy": None, "tokens_per_second": 64000.0, "val_perplexity": 4.5}
    report = report_of(store(tmp_path / "s", [trial(metrics=metrics)]))
    assert "to val perplexity 4.50" in report["findings"]
    assert "64,000" in report["results"]
    assert "task-classification" not in report.pieces


def test_a_task_without_accuracy_has_its_score_and_its_curve(tmp_path):
    events = [Event(kind="val", step=n, time=n, values={"loss": 9 / n, "rmse": 3 / n}) for n in (1, 2)]
    report = report_of(store(tmp_path / "s", [scored({"loss": 4.5, "rmse": 1.5}, events=events)]))
    assert "in 50.0 MB of memory, to val rmse 1.50." in report["findings"]
    assert "memory val rmse val loss 0 mlp 1,000 1.00x 50.0 MB 1.50 4.50" in report["results"]
    assert "Validation rmse" in report["curves"]
    assert not any("accuracy" in report[section] for section in report.pieces)


def test_classes_are_shown_without_an_accuracy(tmp_path):
    report = report_of(store(tmp_path / "s", [scored({"loss": 1, "iou": 0.5}, confusion=PETS)]))
    assert "cat 88.9% 80.0% 84.2% 10" in report["task-classification"]
    assert "accuracy" not in report["task-classification"]


def test_many_classes_become_an_image_with_the_worst_first(tmp_path):
    report = Parsed(page.render(sweeps.many_classes(tmp_path / "s")))
    assert "samples c777 100.0% 4.8%" in report["task-classification"]
    assert "stronger is more of the true class" in report["task-classification"]


def test_a_sweep_in_which_all_failed(tmp_path):
    events = [Event(kind="train", step=n, time=n, values={"loss": x}) for n, x in enumerate([2, 3e38, None])]
    trials = [trial({"lr": lr}, status="diverged", reason="It ran away.", events=events) for lr in (1, 2)]
    report = report_of(store(tmp_path / "s", trials, ["lr"]))
    assert "2 of 2 trials did not finish: 2 diverged." in report["findings"]
    assert report["results"].count("It ran away.") == 2
    assert "Training loss" in report["curves"]


@pytest.fixture
def sweep_here(tmp_path, tmp_path_factory, monkeypatch):
    """Runs the real sweep in this process, with each trial's result written rather than trained."""

    def write_result(spec, folder, children):
        if spec.seed == 99:
            raise KeyboardInterrupt
        result, _ = trial({"seed": spec.seed})
        folder.metrics_file.touch()
        write_record(folder.result_file, result)
        folder.profile_dir.mkdir()
        write_record(folder.profile_file, profile())
        return result

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trial_runner, "run_trial", write_result)
    monkeypatch.setattr(execute.Children, "warm_up", lambda self: None)
    database = tmp_path_factory.getbasetemp() / "report.db"  # shared, since making one takes seconds
    return lambda *overrides: runner.run(*small(*overrides), f"tracking.uri=sqlite:///{database}")


@pytest.mark.slow
def test_a_repeated_sweep_runs_in_rounds_and_logs_its_report(sweep_here, tmp_path):
    assert [
        result.config["seed"] for result in sweep_here("seed=1,2", "repeats=2", "tracking.experiment=rounds")
    ] == [1, 2, 2, 1]
    (logged,) = tmp_path.glob("outputs/artifacts/*/artifacts/report.html")
    assert logged.read_text() == (sweep_folder(tmp_path) / "report.html").read_text()
    assert "means of 4 processes" in Parsed(logged.read_text())["results"]


@pytest.mark.parametrize(("seeds", "done"), [("1,99", 1), ("99,1", 0)])
def test_an_interrupted_sweep_has_a_report(sweep_here, tmp_path, seeds, done):
    with pytest.raises(KeyboardInterrupt):
        sweep_here(f"seed={seeds}")
    report = Parsed((sweep_folder(tmp_path) / "report.html").read_text())
    assert f"The sweep was interrupted: {done} of 2 trials finished" in report["status"]


@pytest.mark.parametrize("error", [OSError("No space left"), KeyboardInterrupt()])
def test_a_report_that_fails_costs_nothing_else(sweep_here, tmp_path, monkeypatch, capsys, error):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(page, "render", fail)
    assert [result.status for result in sweep_here()] == ["ok"]
    assert len(stored_results(tmp_path)) == 1
    assert json.loads((sweep_folder(tmp_path) / "sweep.json").read_text())["status"] == "finished"
    output = capsys.readouterr().out
    assert "The report could not be finished" in output
    assert "Report:" not in output
    assert "#0: Bound by data: loading takes 70% of a step. Try: workers=4" in output
    assert output.splitlines()[-1].startswith("http://")
