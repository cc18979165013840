"""Energy in the table, the files and the report, and as the objective of a search or of `tune`."""

import math
import time
from types import SimpleNamespace

import pytest
from rich.console import Console

from runner.analysis import formats
from runner.analysis.findings import findings
from runner.analysis.latex import as_latex
from runner.analysis.report.page import render
from runner.analysis.search_findings import cost
from runner.cli.table import print_comparison
from runner.config.tune_request import TuneRequest
from runner.records.files import write_record
from runner.records.result import SearchRecord
from runner.records.tuning import Tuning
from runner.tune.probing import Probing
from tests.support.stored import compared, store, trial

WHOLE = {"energy_method": "IOReport: CPU + GPU + memory"}
PARTIAL = {"energy_method": "IOReport: GPU", "energy_lacks": ["CPU", "memory"]}


def using(watts, batch, speed=1000, basis=WHOLE):
    metrics = {"mean_watts": watts, "joules_per_sample": watts / speed}
    return trial({"batch": batch}, speed, metrics=metrics, **basis)


def table(comparison):
    console = Console(record=True, width=80)
    print_comparison(console, comparison)
    return " ".join(console.export_text().split())


def test_energy_is_shown_with_its_method_and_a_partial_sum_is_labelled(tmp_path):
    trials = [using(20, 8), using(12, 16, basis=PARTIAL), trial({"batch": 32})]
    comparison = compared(store(tmp_path / "a", trials, ["batch"]))
    text = table(comparison)
    assert all(cells in text for cells in ("0.0200 20.0", ">=0.0120 >=12.0", "- -")), text
    for shown in (text, render(comparison, tmp_path), formats.as_markdown(comparison)):
        assert "Energy is from IOReport: CPU + GPU + memory (#0); IOReport: GPU (#1)." in shown
        assert "Missing or stalled: CPU, memory." in shown
    efficiency = render(comparison, tmp_path).partition('id="efficiency"')[2].partition("</section>")[0]
    assert "Missing or stalled" in efficiency
    assert "Energy" not in as_latex(comparison)  # It has no column of energy.
    fields = ("mean_watts", "energy_method", "energy_is_partial")
    assert [tuple(map(row.get, fields)) for row in formats.records(comparison)] == [
        (pytest.approx(20), WHOLE["energy_method"], False),
        (pytest.approx(12), "IOReport: GPU", True),
        (None, None, False),
    ]


@pytest.mark.parametrize(("name", "tables"), [("mlp", 1), ("efficientnet_v2_small", 2)])
def test_energy_neither_wraps_the_settings_nor_parts_the_score_from_the_speed(tmp_path, name, tables):
    metrics = {"mean_watts": 20, "joules_per_sample": 0.02}
    trials = [trial({"model": name, "batch": batch}, 1000, metrics=metrics, **WHOLE) for batch in (8, 16)]
    text = table(compared(store(tmp_path / "a", trials, ["model", "batch"])))
    assert text.count(f" {name} 16 ") == text.count("# model batch") == tables
    assert "samples/s ratio memory val accuracy" in text
    assert "J/sample watts" in text


@pytest.mark.parametrize("basis", [WHOLE, PARTIAL])
def test_only_rows_that_were_measured_alike_are_ranked_by_energy(tmp_path, basis):
    comparison = compared(store(tmp_path / "a", [using(20, 8), using(12, 16, basis=basis)], ["batch"]))
    claim = "batch=16 measured the least energy: 0.0120 J per sample"
    assert (claim in " ".join(findings(comparison))) == (basis is WHOLE)


@pytest.mark.parametrize(
    ("objective", "best"),
    [("energy", "#1, batch=16, with 0.0100 J per sample"), ("power", "#0, batch=8, with 20.0 W")],
)
def test_a_stalled_counter_does_not_win_a_search(tmp_path, objective, best):
    trials = [using(20, 8), using(30, 16, 3000), using(1, 32, basis=PARTIAL), trial({"batch": 64})]
    results = [result for result, _ in trials]
    assert [cost(result, objective, results) == math.inf for result in results] == [False, False, True, True]
    folder = store(tmp_path / "a", trials, ["batch"], search=SearchRecord(objective=objective))
    text = " ".join(findings(compared(folder)))
    assert f"Best of 4 for objective={objective}: {best}. 2 of the trials counted as failed" in text


@pytest.mark.parametrize(
    ("objective", "batch", "claim"),
    [("speed", 256, "Fastest"), ("energy", 16, "Most efficient"), ("power", 4, "Least power-hungry")],
)
def test_tune_aims_at_its_objective(tmp_path, objective, batch, claim):
    speeds_and_watts = {4: (100, 10), 16: (400, 12), 64: (800, 40), 256: (1000, 90)}
    folder = store(tmp_path / "a", [], ["batch"])

    def run(number, spec):
        speed, watts = speeds_and_watts[spec.batch]
        assert objective == "speed" or spec.stop_after > 2
        result, files = using(watts, spec.batch, speed)
        result.metrics.train_samples = 5000
        folder.trial(number).write_config(files["config"])
        write_record(folder.trial(number).result_file, result)
        return result

    fixed = ["precision=fp32", "activations=keep", "accumulation=1", f"objective={objective}"]
    request = TuneRequest(["model=mlp", "batch=4,16,64,256", *fixed], None, None)
    tuning = Tuning(time_budget=180, memory_bytes=10**10, objective=objective)
    Probing(request, request.space, folder, tuning).search(SimpleNamespace(run=run), time.monotonic())
    assert f"{claim} that fits: batch={batch} " in table(compared(folder))
