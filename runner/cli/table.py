"""A comparison in the terminal: a table that fits 80 columns, then what it comes to."""

from collections.abc import Iterable

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

from runner.analysis import columns, notes
from runner.analysis.comparison import Comparison
from runner.analysis.findings import decisions, what_ran

WIDTH = 80
_GAP = 2
_LEAST_ROOM_FOR_KEYS = 12
# In this order, where time to target or compile time would not fit otherwise.
_GIVE_WAY = ("ratio", columns.ACCURACY.heading)


def print_comparison(console: Console, comparison: Comparison, recommend: bool = True) -> None:
    if comparison.rows:
        print_sentences(console, filter(None, [what_ran(comparison)]), "bold")
        print_sentences(console, columns.sweep_legend(comparison))
        _print_table(console, comparison)
        print_sentences(console, columns.captions(comparison), "dim")
        console.print()
    print_sentences(console, [*decisions(comparison), *notes.diagnoses(comparison)])
    print_sentences(console, [*notes.cautions(comparison), *notes.trial_notes(comparison)], "yellow")
    if recommend:
        print_recommendation(console, comparison)


def print_recommendation(console: Console, comparison: Comparison) -> None:
    """The command that `tune` found, unbroken on a line of its own."""
    if comparison.tuning and comparison.tuning.command:
        console.print("\nTo train with the fastest setting that fits:")
        console.print(comparison.tuning.command, style="bold", soft_wrap=True)


def print_sentences(console: Console, sentences: Iterable[str], style: str | None = None) -> None:
    for sentence in sentences:
        console.print(_printable(console, sentence), style=style, width=min(WIDTH, console.width))


def _print_table(console: Console, comparison: Comparison) -> None:
    labels = {"#": columns.row_labels(comparison)}
    settings, figures = columns.setting_columns(comparison), columns.figure_columns(comparison, brief=True)
    figures = {name: [_printable(console, cell) for cell in cells] for name, cells in figures.items()}
    # Figures are never cut. The settings get what is left, and fold if they must.
    space = min(WIDTH, console.width) + _GAP - _width(labels)
    if figures.keys() & {columns.TO_TARGET.heading, columns.COMPILING.heading}:
        for name in _GIVE_WAY:
            if space - _width(figures) < min(_LEAST_ROOM_FOR_KEYS, _width(settings)):
                figures.pop(name, None)
    room = max(_LEAST_ROOM_FOR_KEYS, space - _width(figures))
    if _width(settings) > room and len(settings) > 1:
        settings = {
            ", ".join(settings): [", ".join(values) for values in zip(*settings.values(), strict=True)]
        }

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
    table.add_column("#", justify="right", no_wrap=True)
    for name in settings:
        table.add_column(name, overflow="fold", max_width=room - _GAP)
    for name in figures:
        table.add_column(name, justify="left" if name in ("verdict", "tune") else "right", no_wrap=True)
    cells = zip(*labels.values(), *settings.values(), *figures.values(), strict=True)
    for row, texts in zip(comparison.rows, cells, strict=True):
        style = "red" if row.status != "ok" or row.failed_check else None
        table.add_row(*(_printable(console, text) for text in texts), style=style)
    console.print(table, width=min(WIDTH, console.width))


def _width(table: columns.Columns) -> int:
    return sum(_GAP + max(map(cell_len, [name, *cells])) for name, cells in table.items())


def _printable(console: Console, text: str) -> str:
    if console.options.ascii_only:
        return text.replace("±", "+-").encode(console.encoding, "replace").decode(console.encoding)
    return text
