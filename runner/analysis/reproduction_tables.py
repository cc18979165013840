"""Formats a recipe's checks for the terminal and the report."""

from dataclasses import dataclass, field

from runner.analysis.comparison import Comparison
from runner.common.text import format_bytes, format_number
from runner.records.recipe import Check, Reproduction

_SUFFIXES = {None: "", "percent": "%", "error_percent": "% error", "minutes": " min", "GB": " GB"}


@dataclass(frozen=True)
class Block:
    """A sentence with an optional table under it. The table's first row is its header."""

    sentence: str
    table: list[list[str]] = field(default_factory=list)


def headline(reproduction: Reproduction) -> str:
    return f"Recipe {reproduction.name}: {reproduction.verdict}. {reproduction.why}"


def blocks(reproduction: Reproduction, comparison: Comparison) -> list[Block]:
    shown = [_side_by_side(reproduction.show, comparison)] if reproduction.show and comparison.rows else []
    return [*shown, *map(describe, reproduction.checks)]


def describe(check: Check) -> Block:
    reference = check.reference
    suffix, figures = _SUFFIXES[reference.unit], reference.figures
    name = reference.metric + (f" of step {reference.step}" if reference.step else "")
    what = f"{name}, {check.setting}" if check.setting else name
    ours = "-" if check.ours is None else f"{check.ours:.5g}{suffix}"
    ours += f" (the mean of {len(check.trials)} trials)" * (check.ours is not None and len(check.trials) > 1)
    outcome = f"{check.verdict} ({check.why})"

    def published(low: float, high: float) -> str:
        return f"{low:g}{suffix}" if low == high else f"{low:g} to {high:g}{suffix}"

    if None in figures:
        return Block(f"{what}: published {published(*figures[None])}, here {ours}: {outcome}.")
    rows = [
        [
            str(hardware),
            published(low, high),
            f"{2 * check.ours / (low + high):.2f}x" if check.ours and low + high else "-",
        ]
        for hardware, (low, high) in figures.items()
    ]
    here = [f"Here: {check.machine or 'nothing ran'}", ours, ""]
    return Block(f"{what}: {outcome}.", [["hardware", "figure", "here over that"], *rows, here])


def _side_by_side(metrics: list[str], comparison: Comparison) -> Block:
    def cell(name: str, value: float) -> str:
        return format_bytes(value) if name.endswith("_bytes") else format_number(value)

    rows = [
        [
            comparison.name(row),
            *(cell(name, found.mean) if (found := row.metric(name)) else "-" for name in metrics),
        ]
        for row in comparison.rows
    ]
    return Block("Side by side:", [["setting", *metrics], *rows])
