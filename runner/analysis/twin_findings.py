"""What changed between the first sweep and the later ones, as plain sentences."""

from collections.abc import Iterator, Sequence

from runner.analysis.comparison import Comparison, Row
from runner.analysis.judge import TIES
from runner.analysis.twins import changed_throughout
from runner.common.text import some_of


def against_twins(comparison: Comparison) -> Iterator[str]:
    before = comparison.rows_of(comparison.sweeps[0])
    for after in filter(None, map(comparison.rows_of, comparison.sweeps[1:])):
        pairs = {row: twin for row in after if (twin := comparison.reference(row))}
        if any(row in comparison.near_twins for row in after):
            changed = after[0].describe(changed_throughout(before, after, comparison.keys))
            yield f"All of {after[0].letter} has {changed}, so its twins in A are equal only in the rest."
        yield from _speeds(comparison, pairs)
        if lone := [row for row in after if row not in pairs]:
            yield f"No twin in A: {labels(lone)}."
        if lone := [row for row in before if row not in pairs.values()]:
            yield f"No twin in {after[0].letter}: {labels(lone)}."


def labels(rows: Sequence[Row]) -> str:
    return some_of([f"#{row.label}" for row in rows], most=20)


def _speeds(comparison: Comparison, pairs: dict[Row, Row]) -> Iterator[str]:
    """Names the row that lost most speed, and the one that gained most."""
    ratios = {
        row: ratio
        for row, twin in pairs.items()
        if (ratio := row.ratio_to(twin))
        and row in comparison.eligible_rows
        and not (row.is_busy or twin.is_busy)
    }
    verdicts = {row: comparison.speed_verdicts.get(row) for row in ratios}
    changed = [row for row in ratios if verdicts[row] not in TIES and round(ratios[row], 2) != 1]
    for word, power in (("slower", -1), ("faster", 1)):
        if factors := {row: factor for row in changed if (factor := ratios[row] ** power) > 1}:
            row = max(factors, key=factors.__getitem__)
            verb, basis = ("is", "") if verdicts[row] else ("measured", " (from single runs)")
            more = f", the most of {len(factors)} {word} rows" * (len(factors) > 1)
            yield f"{comparison.name(row)} {verb} {factors[row]:.2f}x {word} than its twin{basis}{more}."
    if set(verdicts.values()) == {"same"}:
        yield f"The speeds in {next(iter(ratios)).letter} are the same as their twins'."
    elif ratios and not changed:
        yield f"No speed in {next(iter(ratios)).letter} can be told from its twin's."
