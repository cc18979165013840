"""report.html: what it holds, and that every sweep gets one without ever depending on it."""

import json
from html.parser import HTMLParser

import matplotlib
import pytest
from scipy import stats

import runner
from runner.analysis.report import drawing, page
from runner.analysis.report.layout import Grid, as_grid, plotted_keys
from runner.analysis.report.setting_charts import setting_charts
from runner.records.outputs import write_record
from runner.records.result import Confusion, Event
from runner.sweep import execute, trial_runner
from tests.support import small, stored_results, sweep_folder
from tests.support.stored import (
    HOSTILE,
    PETS,
    compared,
    grid,
    hostile,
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
        self.pieces[self._section].append(text)

    def __getitem__(self, section):
        return " ".join(" ".join(self.pieces[section]).split())


def report_of(folder):
    return Parsed(page.render(compared(folder)))


@pytest.fixture
def drawn(monkeypatch):
    """The axes of each chart, by title."""
    axes_by_title = {}
    monkeypatch.setattr(drawing, "finish", axes_by_title.__setitem__)
    return axes_by_title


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
    assert "1 16 300 3.00x 50.0 MB 90.0% 2 32 oom: It did not fit." in report["results"]
    assert "#0: On battery." in report["results"]
    assert all(
        title in report["settings"] for title in ("Samples per second", "Peak memory", "8 16 32 batch")
    )
    assert all(title in report["curves"] for title in ("Training loss", "Validation accuracy", "Memory over"))
    assert "cat 88.9% 80.0% 84.2% 10" in report["classes"]
    assert "cat dog eel cat 8 2 dog 5 eel 1 4" in report["classes"]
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


@pytest.mark.parametrize("key", ["batch", "seed"], ids=["lines", "bars"])
def test_charts_draw_the_means_and_intervals(tmp_path, drawn, key):
    speeds = {8: [90, 100, 110], 32: [295, 300, 305]}
    trials = [trial({key: value}, speeds[value][n]) for n in range(3) for value in speeds]
    setting_charts(compared(store(tmp_path / "s", trials, [key])))
    (whiskers,) = next(iter(drawn.values())).collections
    ends = [segment[:, int(key == "batch")].tolist() for segment in whiskers.get_segments()]
    assert ends == [
        pytest.approx(stats.t.interval(0.95, 2, row[1], stats.sem(row))) for row in speeds.values()
    ]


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


def test_a_search_is_drawn_against_each_key(tmp_path, drawn):
    trials = [trial({"lr": 1 / n, "batch": n}, 10 * n) for n in range(1, 33)]
    setting_charts(compared(store(tmp_path / "s", trials, ["lr", "batch"])))
    points = drawn["Samples per second by batch"].lines[0].get_xydata().tolist()
    assert points == [[n, 10 * n] for n in range(1, 33)]
    assert "Peak memory by lr" in drawn


def test_the_users_text_stays_text(tmp_path):
    with matplotlib.rc_context({"text.usetex": True}):  # as a user's matplotlibrc may say
        report = report_of(hostile(tmp_path / "s"))
    assert not {"script", "img"} & set(report.tags)
    for section in ("findings", "results", "settings", "curves", "classes", "profiles", "machine", "command"):
        assert HOSTILE in report[section], section


def test_a_language_model_has_no_classes(tmp_path):
    metrics = {"val_accuracy": None, "tokens_per_second": 64000.0, "val_perplexity": 4.5}
    report = report_of(store(tmp_path / "s", [trial(metrics=metrics)]))
    assert "perplexity of 4.50" in report["findings"]
    assert "64,000" in report["results"]
    assert "classes" not in report.pieces


def test_a_task_without_accuracy_has_its_score_and_its_curve(tmp_path):
    events = [Event(kind="val", step=n, time=n, values={"loss": 9 / n, "rmse": 3 / n}) for n in (1, 2)]
    report = report_of(store(tmp_path / "s", [scored({"loss": 4.5, "rmse": 1.5}, events=events)]))
    assert "in 50.0 MB of memory, to rmse 1.50." in report["findings"]
    assert "memory rmse val loss 0 mlp 1,000 1.00x 50.0 MB 1.50 4.50" in report["results"]
    assert "Validation rmse" in report["curves"]
    assert not any("accuracy" in report[section] for section in report.pieces)


def test_classes_are_shown_without_an_accuracy(tmp_path):
    report = report_of(store(tmp_path / "s", [scored({"loss": 1, "iou": 0.5}, confusion=PETS)]))
    assert "cat 88.9% 80.0% 84.2% 10" in report["classes"]
    assert "accuracy" not in report["classes"]


def test_many_classes_become_an_image_with_the_worst_first(tmp_path):
    counts = [(n, n, 5) for n in range(1000)] + [(777, 3, 50), (777, 4, 50)]
    confusion = Confusion(classes=[f"c{n}" for n in range(1000)], counts=counts)
    report = report_of(store(tmp_path / "s", [trial(confusion=confusion)]))
    assert "samples c777 100.0% 4.8%" in report["classes"]
    assert any(link.startswith("data:image/png") for link in report.links)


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
    assert "Means of 2 processes" in Parsed(logged.read_text())["results"]


@pytest.mark.parametrize(("seeds", "done"), [("1,99", 1), ("99,1", 0)])
def test_an_interrupted_sweep_has_a_report(sweep_here, tmp_path, seeds, done):
    with pytest.raises(KeyboardInterrupt):
        sweep_here(f"seed={seeds}")
    report = Parsed((sweep_folder(tmp_path) / "report.html").read_text())
    assert f"The sweep was interrupted. Trials with a result: {done} of 2." in report["findings"]


@pytest.mark.parametrize("error", [OSError("No space left"), KeyboardInterrupt()])
def test_a_report_that_fails_costs_nothing_else(sweep_here, tmp_path, monkeypatch, capsys, error):
    def fail(comparison):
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
