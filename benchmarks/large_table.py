"""Times training on a table: its steady speed, and the time and memory up to the first step."""

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import product, throughput
from benchmarks.tables import print_table
from benchmarks.workloads import CLASSES, COLUMNS, Workload

ROWS = (100_000, 1_000_000)
_FEW_ROWS = 1000
_ROWS_AT_ONCE = 100_000


class FirstStep:
    """A hook that writes down when the first step was taken."""

    def __init__(self, file: str) -> None:
        self._file = Path(file)

    def step(self, _trial: object) -> None:
        self._file.write_text(repr(time.time()))


def report_speed(device: str, rivals: Collection[str], rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        steps = 15_000 if device == "cpu" else 30_000
        work = Workload("mlp", device, "fp32", steps, table=Path(folder, "table.parquet"))
        _apart(write_table, work.table, work.samples * 5 // 4, False)  # A fifth is for validation.
        throughput.report([work.against(rivals)], rounds)


def report_start(device: str, sizes: Collection[int] = ROWS) -> None:
    lines = []
    for name, is_mixed in (("numbers.csv", False), ("numbers.parquet", False), ("mixed.csv", True)):
        least = _measure(device, name, _FEW_ROWS, is_mixed)
        for rows in sizes:
            found, size = _measure(device, name, rows, is_mixed), 4 * rows * COLUMNS
            reading, trial = found["reading"], found["trial"] - least["trial"]
            lines.append(
                {
                    "table": f"{rows:,} rows, {name}",
                    "file, MB": f"{found['file'] / 1e6:,.0f}",
                    "first step, s": f"{found['first step']:.1f}",
                    "above a tiny table's, s": f"{found['first step'] - least['first step']:.1f}",
                    "reading, CPU s": f"{found['cpu']:.1f}",
                    "reading, MB": f"{reading / 1e6:,.0f} ({reading / size:.1f}x)",
                    "trial, MB": f"{trial / 1e6:,.0f} ({trial / size:.1f}x)",
                }
            )
    print_table(
        f"{COLUMNS} columns; memory above the imports', and in brackets over the size as float32", lines
    )


def write_table(path: Path, rows: int, is_mixed: bool) -> None:
    """Numbers of six decimals. If `is_mixed`, five columns are categories, one dates, and five have gaps."""
    import numpy as np
    import pyarrow as pa
    from pyarrow import csv, parquet

    random = np.random.default_rng(0)
    towns = pa.array(["Bonn", "Cork", "Graz", "Lyon", "Pisa"])

    def chunk(count: int) -> pa.Table:
        columns = {f"x{number}": random.normal(size=count).round(6) for number in range(COLUMNS)}
        for number in range(5 * is_mixed):
            columns[f"x{number}"] = towns.take(random.integers(0, len(towns), count))
            columns[f"x{5 + number}"] = pa.array(columns[f"x{5 + number}"], mask=random.random(count) < 0.1)
        if is_mixed:
            columns["x10"] = np.datetime64("2020-01-01") + random.integers(0, 2000, count)
        return pa.table(columns | {"label": random.integers(0, CLASSES, count)})

    writer = parquet.ParquetWriter if path.suffix == ".parquet" else csv.CSVWriter
    with writer(path, chunk(1).schema) as file:
        for start in range(0, rows, _ROWS_AT_ONCE):
            file.write_table(chunk(min(_ROWS_AT_ONCE, rows - start)))


def read_once(path: Path) -> dict[str, float]:
    """What the command's own process does with a file that is not in the cache yet."""
    import pandas  # noqa: F401 (pyarrow imports it when it first makes an array)

    from runner.data.sources.cache import Cache
    from runner.data.sources.tables import files, parsing  # noqa: F401 (the source imports these late)
    from runner.data.sources.tables.source import read_table
    from runner.spec.components import DatasetSpec

    before = resource.getrusage(resource.RUSAGE_SELF)
    read_table(path, Cache(path.parent / "apart"), DatasetSpec(name="table", _target_="a.b"), target="label")
    after = resource.getrusage(resource.RUSAGE_SELF)
    return {
        "cpu": after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime,
        "reading": (after.ru_maxrss - before.ru_maxrss) * (1 if sys.platform == "darwin" else 1024),
    }


def _measure(device: str, name: str, rows: int, is_mixed: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        path, stamp = Path(folder, name), Path(folder, "first-step")
        _apart(write_table, path, rows, is_mixed)
        table = ("dataset=table", f"dataset.path={path}", "dataset.target=label", f"data_dir={folder}")
        hook = ("+hooks.first._target_=benchmarks.large_table.FirstStep", f"+hooks.first.file={stamp}")
        started = time.time()
        run = product.run("model=mlp", f"device={device}", "steps=1", *table, *hook)
        return _apart(read_once, path) | {
            "file": path.stat().st_size,
            "first step": float(stamp.read_text()) - started,
            "trial": run.results[0]["metrics"]["peak_rss_bytes"],
        }


def _apart(function: Callable[..., Any], *arguments: object) -> Any:
    """In a new interpreter, since a process's peak memory is passed on to those that it starts."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
