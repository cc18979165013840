"""A comparison in the terminal: a table that fits 80 columns, followed by the findings."""

import os
from collections.abc import Iterable

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

from runner.analysis import columns, notes
from runner.analysis.captions import captions
from runner.analysis.comparison import Comparison
from runner.analysis.findings import chosen_tasks, key_findings, shared_settings
from runner.analysis.provenance import code_diffs
from runner.analysis.tune_findings import SUPERLATIVES

WIDTH = 80
_GAP = 2
_MIN_SETTINGS_WIDTH = 12
_MAX_DIFF_LINES = 40
_WORDS = ("verdict", columns.SCORE_VERDICT, "tune")
_DIFF_STYLES = {"-": "red", "+": "green"}


def print_comparison(console: Console, comparison: Comparison, recommend: bool = True) -> None:
    if comparison.rows:
        print_sentences(console, filter(None, [shared_settings(comparison)]), "bold")
        print_sentences(console, columns.sweep_legend(comparison))
        print_sentences(console, chosen_tasks(comparison), "dim")
        _print_tables(console, comparison)
        print_sentences(console, captions(comparison), "dim")
        console.print()
    print_sentences(console, [*key_findings(comparison), *notes.diagnoses(comparison)])
    _print_trace(console, comparison)
    print_sentences(console, [*notes.sweep_warnings(comparison), *notes.trial_notes(comparison)], "yellow")
    _print_code_diffs(console, comparison)
    if recommend:
        print_recommendation(console, comparison)


def print_recommendation(console: Console, comparison: Comparison) -> None:
    """Prints the command that `tune` found without wrapping, so that it can be copied."""
    if comparison.tuning and comparison.tuning.command:
        console.print(f"\nTo train with the {SUPERLATIVES[comparison.tuning.objective]} setting that fits:")
        console.print(comparison.tuning.command, style="bold", soft_wrap=True)


def print_sentences(console: Console, sentences: Iterable[str], style: str | None = None) -> None:
    for sentence in sentences:
        console.print(_printable(console, sentence), style=style, width=min(WIDTH, console.width))


def _print_code_diffs(console: Console, comparison: Comparison) -> None:
    lines = [line for diff in code_diffs(comparison) for line in diff]
    for line in lines[:_MAX_DIFF_LINES]:
        console.print(_printable(console, line), style=_DIFF_STYLES.get(line[:1]), soft_wrap=True)
    if lines[_MAX_DIFF_LINES:]:
        print_sentences(console, [f"The report has the other {len(lines) - _MAX_DIFF_LINES:,} lines."], "dim")


def _print_trace(console: Console, comparison: Comparison) -> None:
    if traces := [file for trial in comparison.trials if (file := trial.folder.trace_file).is_file()]:
        others = " Each profiled trial has its own." * (len(traces) > 1)
        console.print(f"Trace: {os.path.relpath(traces[0])}", soft_wrap=True)
        print_sentences(console, [f"To see it, drop the file on ui.perfetto.dev in a browser.{others}"])


def _print_tables(console: Console, comparison: Comparison) -> None:
    """Figures are never truncated. If they do not fit one table, scores and energy get their own."""
    figures, further, energy = (
        {name: [_printable(console, cell) for cell in cells] for name, cells in table.items()}
        for table in (
            columns.metric_columns(comparison, True),
            columns.score_table(comparison, True),
            columns.energy_columns(comparison),
        )
    )
    settings = columns.setting_columns(comparison)
    settings_width = min(_MIN_SETTINGS_WIDTH, _width(settings))
    room = _space(console, comparison) - settings_width
    tables = [figures]
    if _width(figures) > room and further:
        tables = [{name: cells for name, cells in figures.items() if name not in further}, {}]
        for name, cells in further.items():
            if tables[-1] and _width(tables[-1] | {name: cells}) > room:
                tables.append({})
            tables[-1][name] = cells
    if _width(tables[0]) > room:
        tables[0].pop("ratio", None)
    # Energy is no reason to wrap the settings.
    if energy and _width(tables[-1] | energy) + _width(settings) > _space(console, comparison):
        tables.append({})
    tables[-1] |= energy
    for number, table in enumerate(tables):
        if number:
            console.print()
        _print_table(console, comparison, table)


def _space(console: Console, comparison: Comparison) -> int:
    """The width that the settings and the figures share."""
    return min(WIDTH, console.width) + _GAP - _width({"#": columns.row_labels(comparison)})


def _print_table(console: Console, comparison: Comparison, metrics: columns.Columns) -> None:
    labels, settings = {"#": columns.row_labels(comparison)}, columns.setting_columns(comparison)
    # The settings get the remaining width, and wrap if they must.
    room = max(_MIN_SETTINGS_WIDTH, _space(console, comparison) - _width(metrics))
    if _width(settings) > room and len(settings) > 1:
        settings = {
            ", ".join(settings): [", ".join(values) for values in zip(*settings.values(), strict=True)]
        }

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
    table.add_column("#", justify="right", no_wrap=True)
    for name in settings:
        table.add_column(name, overflow="fold", max_width=room - _GAP)
    for name in metrics:
        table.add_column(name, justify="left" if name in _WORDS else "right", no_wrap=True)
    cells = zip(*labels.values(), *settings.values(), *metrics.values(), strict=True)
    for row, texts in zip(comparison.rows, cells, strict=True):
        style = "red" if row.status != "ok" or row.failed_check else None
        table.add_row(*(_printable(console, text) for text in texts), style=style)
    console.print(table, width=min(WIDTH, console.width))


def _width(table: columns.Columns) -> int:
    return sum(_GAP + max(map(cell_len, [name, *cells])) for name, cells in table.items())


def _printable(console: Console, text: str) -> str:
    if console.options.ascii_only:
        text = text.replace("±", "+-").replace(columns.TIMES_OR_DIVIDED, "x/")
        return text.encode(console.encoding, "replace").decode(console.encoding)
    return text
