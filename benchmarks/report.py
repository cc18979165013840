"""Times how long a large report takes to write, and to open in Chromium: python -m benchmarks.report"""

import argparse
import math
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from benchmarks.tables import print_table
from runner.analysis.comparison import Comparison, compare
from runner.analysis.report.page import write_report
from runner.analysis.stored import StoredSweep, Trial
from runner.records.outputs import SweepFolder
from runner.records.result import Metrics, Result, SearchRecord, Sweep

_CURVES = ("train/loss", "val/loss", "val/accuracy", "speed", "peak_memory")
_POINTS = 200  # The most that is read of any curve.
_ROUNDS = 5

# Waits until the charts in the window are painted, and gives the seconds since the page was asked for.
_WHEN_DRAWN = """async () => {
    const frame = () => new Promise(requestAnimationFrame);
    const isDue = chart => {
        const { top, bottom } = chart.getBoundingClientRect();
        return chart.checkVisibility() && top < innerHeight && bottom > 0 && !chart.querySelector("svg");
    };
    while (!window.Plotly || [...document.querySelectorAll(".chart")].some(isDue)) await frame();
    await frame();
    await frame();
    return performance.now() / 1000;
}"""


def made_up_search(folder: Path, count: int) -> Comparison:
    """The page's cost depends on the number of trials and points, not on their values."""
    chance, trials = random.Random(0), []
    for number in range(count):
        settings = {"model": "mlp", "lr": 10 ** chance.uniform(-5, 0), "batch": 2 ** chance.randint(4, 9)}
        settings["optimizer.weight_decay"] = chance.uniform(0, 0.1)
        rate = chance.uniform(0.002, 0.02)
        curves = {
            name: [(step, math.exp(-rate * step) * chance.uniform(0.9, 1)) for step in range(_POINTS)]
            for name in _CURVES
        }
        loss = curves["val/loss"][-1][1]
        metrics = Metrics(
            samples_per_second=1 / rate, peak_memory_bytes=1, val_loss=loss, val_accuracy=1 - loss
        )
        result = Result(status="ok", config=settings, metrics=metrics)
        trials.append(Trial(SweepFolder(folder).trial(number), result, settings, curves))
    record = Sweep(name="s", arguments=[], started=0, keys=[], trials=count, experiment="", status="finished")
    record.search = SearchRecord(objective="loss")
    return compare([StoredSweep(SweepFolder(folder), record, trials, [])])


def seconds_to_open(browser: Browser, address: str) -> float:
    page = browser.new_page(viewport={"width": 1440, "height": 900})  # Each has a cache of its own.
    page.goto(address)
    seconds = float(page.evaluate(_WHEN_DRAWN))
    page.close()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("--trials", type=int, nargs="+", default=[6, 200])
    rows = []
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        for count in parser.parse_args().trials:
            comparison, file = made_up_search(Path(folder), count), Path(folder) / f"{count}.html"
            started = time.perf_counter()
            write_report(comparison, file)
            row = {"trials": str(count), "MB": f"{file.stat().st_size / 1e6:.1f}"}
            row["written, s"] = f"{time.perf_counter() - started:.2f}"
            for heading, anchor in (("opened, s", ""), ("opened at the curves, s", "#curves")):
                seconds = [seconds_to_open(browser, file.as_uri() + anchor) for _ in range(_ROUNDS)]
                row[heading] = f"{statistics.median(seconds):.2f}"
            rows.append(row)
    print_table(f"A search's report, until the charts in view are drawn; median of {_ROUNDS}", rows)


if __name__ == "__main__":
    main()
