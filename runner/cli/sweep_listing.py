"""`python -m runner list sweeps`: what outputs/ holds."""

import time

from rich import box
from rich.table import Table

from runner.analysis.columns import score_column
from runner.analysis.comparison import compare
from runner.analysis.ranking import rankings
from runner.analysis.stored import read_sweep
from runner.cli.console import make_console
from runner.common.text import format_bytes, format_command
from runner.errors import RequestError
from runner.records.outputs import OUTPUTS, SweepFolder
from runner.sweep.tidying import files_in, is_running, size_of, weights_of

_HEADINGS = ("sweep", "started", "status", "ok", "best", "size")


def print_sweeps() -> None:
    console, folders = make_console(), list(dict.fromkeys(SweepFolder.stored()))
    if not folders:
        console.print(f"There is no sweep in {OUTPUTS.absolute()} yet.", soft_wrap=True)
        return
    sizes = [size_of(files_in(folder.path)) for folder in folders]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
    for heading in _HEADINGS:
        table.add_column(heading, justify="right" if heading in ("ok", "size") else "left")
    for folder, size in zip(folders, sizes, strict=True):
        table.add_row(folder.argument, *_describe(folder), format_bytes(size))
    # A name that was folded could not be copied, so the table takes the width that it needs.
    console.width = 10_000
    console.print(table)
    weights = size_of(file for folder in folders for trial in folder.trials() for file in weights_of(trial))
    advice = f", of which {format_bytes(weights)} are weights. To free some: {format_command(['clean'])}"
    console.print(f"{format_bytes(sum(sizes))} in all{advice if weights else '.'}")


def _describe(folder: SweepFolder) -> tuple[str, str, str, str]:
    try:
        sweep = read_sweep(folder, with_curves=False)
    except RequestError:
        return "-", "unreadable", "-", "-"
    record = sweep.record
    status = (
        "running" if is_running(folder) else "interrupted" if record.status == "running" else record.status
    )
    ok = sum(trial.result.status == "ok" for trial in sweep.trials)
    best = []
    for ranking in rankings(compare([sweep])):
        column = score_column(ranking.monitor.name)
        caveat = f" ({ranking.caveat})" * bool(ranking.caveat)
        best.append(f"{column.heading} {column.text(ranking.winner, margin=False)}{caveat}")
    started = time.strftime("%Y-%m-%d", time.localtime(record.started))
    return started, status, f"{ok}/{record.trials or len(folder.numbers())}", ", ".join(best) or "-"
