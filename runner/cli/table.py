"""A sweep's results as a table that fits 80 columns."""

from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from runner.outputs import trial_name
from runner.result import Result, flatten, spell
from runner.text import format_bytes, format_number

WIDTH = 80
_ROOM_FOR_KEYS = 34


def print_table(console: Console, results: Mapping[int, Result], keys: Sequence[str]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column("#", justify="right", no_wrap=True)
    keys = keys or ["model"]
    values = {n: [spell(flatten(result.config).get(key)) for key in keys] for n, result in results.items()}
    if sum(2 + max(map(len, column)) for column in zip(keys, *values.values(), strict=True)) > _ROOM_FOR_KEYS:
        values = {number: [trial_name(result.config, keys)] for number, result in results.items()}
        headers: Sequence[str] = ["setting"]
    else:
        headers = keys
    for header in headers:
        table.add_column(header, overflow="fold")
    for header in ("samples/s", "ratio", "memory", "accuracy"):
        table.add_column(header, justify="right", no_wrap=True)

    speeds = (result.metrics.samples_per_second for result in results.values() if result.status == "ok")
    baseline = next(filter(None, speeds), None)
    for number, result in results.items():
        if result.status == "ok":
            table.add_row(str(number), *values[number], *_figures(result, baseline))
        else:
            table.add_row(str(number), *values[number], result.status, "-", "-", "-", style="red")
    console.print(table, width=min(WIDTH, console.width))


def _figures(result: Result, baseline: float | None) -> list[str]:
    metrics = result.metrics
    speed, memory, accuracy = metrics.samples_per_second, metrics.peak_memory_bytes, metrics.val_accuracy
    return [
        "-" if speed is None else format_number(speed),
        f"{speed / baseline:.2f}x" if speed and baseline else "-",
        "-" if memory is None else ">=" * result.memory_is_lower_bound + format_bytes(memory),
        "-" if accuracy is None else f"{accuracy:.1%}",
    ]
