"""The columns of a comparison as text, shared by the terminal, Markdown and the report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from runner.analysis.comparison import Comparison, Row
from runner.common.text import format_bytes, format_number


@dataclass(frozen=True)
class MetricColumn:
    """How one metric is shown."""

    heading: str
    metric: str
    format: Callable[[float], str]
    shows_margin: bool = False

    def text(self, row: Row, margin: bool = True) -> str | None:
        found = row.metric(self.metric)
        if found is None:
            return None
        text = ">=" * (self is MEMORY and row.memory_is_lower_bound) + self.format(found.mean)
        if margin and self.shows_margin and found.mean and found.margin:
            share = found.margin / found.mean
            text += f" ±{share:.1%}" if share < 0.0995 else f" ±{share:.0%}"
        return text


def _seconds(value: float) -> str:
    return f"{format_number(value)} s"


def _with_prefix(value: float) -> str:
    for prefix, size in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6)):
        if value >= size * 0.9995:
            return f"{format_number(value / size)} {prefix}"
    return format_number(value)


SPEED = MetricColumn("samples/s", "samples_per_second", format_number, shows_margin=True)
TOKENS = MetricColumn("tokens/s", "tokens_per_second", format_number, shows_margin=True)
STEP = MetricColumn("ms/step", "step_ms", format_number)
MEMORY = MetricColumn("memory", "peak_memory_bytes", format_bytes, shows_margin=True)
ACCURACY = MetricColumn("accuracy", "val_accuracy", "{:.1%}".format)
PERPLEXITY = MetricColumn("perplexity", "val_perplexity", format_number)
LOSS = MetricColumn("val loss", "val_loss", "{:#.3g}".format)
TO_TARGET = MetricColumn("to target", "time_to_target_seconds", _seconds, shows_margin=True)
COMPILING = MetricColumn("compiling", "compile_seconds", _seconds)
FLOPS = MetricColumn("FLOP/s", "flops_per_second", _with_prefix)
CEILING = MetricColumn("of ceiling", "ceiling_share", "{:.1%}".format)
ENERGY = MetricColumn("J/sample", "joules_per_sample", format_number)

Columns = dict[str, list[str]]


def score_column(name: str) -> MetricColumn:
    """The column of a validation score, such as `rmse`."""
    known = {column.heading: column for column in (ACCURACY, PERPLEXITY)}
    return known.get(name) or MetricColumn(name, f"val_{name}", format_number)


def score_columns(comparison: Comparison) -> list[MetricColumn]:
    return list(dict.fromkeys([ACCURACY, *map(score_column, comparison.main_scores), PERPLEXITY]))


def setting_columns(comparison: Comparison) -> Columns:
    keys = comparison.keys or ["model"]
    return {key: [row.value(key) for row in comparison.rows] for key in keys}


def metric_columns(comparison: Comparison, brief: bool = False) -> Columns:
    """A failed row shows its status in place of its speed. `brief` selects what fits a terminal."""
    rows, baseline = comparison.rows, comparison.baseline

    def measured(*metrics: MetricColumn) -> Columns:
        return _measured(rows, metrics, not brief)

    columns = {SPEED.heading: [SPEED.text(row) or "-" if row.status == "ok" else row.status for row in rows]}
    if tuning := comparison.tuning:  # A probe is too short for its accuracy to mean anything.
        columns |= ({} if brief else measured(TOKENS, STEP)) | measured(MEMORY)
        return columns | {"tune": [tuning.place(row.trials[0].number) or "" for row in rows]}
    columns["ratio"] = [f"{ratio:.2f}x" if (ratio := row.ratio_to(baseline)) else "-" for row in rows]
    verdicts = [row.verdict_against(baseline) for row in rows]
    if any(verdicts):
        pairs = zip(rows, verdicts, strict=True)
        columns["verdict"] = ["baseline" if row is baseline else verdict or "-" for row, verdict in pairs]
    if not brief:
        if any(len(row.trials) > 1 for row in rows):
            columns["runs"] = [f"{len(row.ok_trials)}/{len(row.trials)}" for row in rows]
        columns |= measured(TOKENS, STEP)
    columns[MEMORY.heading] = [MEMORY.text(row, not brief) or "-" for row in rows]
    scores = measured(*score_columns(comparison))
    columns |= scores
    if not (brief and scores):
        columns |= measured(LOSS)
    if any(row.reached_target is not None for row in rows):
        columns[TO_TARGET.heading] = [_time_to_target(row, not brief) for row in rows]
    return columns | measured(COMPILING)


def efficiency_columns(comparison: Comparison) -> Columns:
    return {} if comparison.tuning else _measured(comparison.rows, (FLOPS, CEILING, ENERGY))


def _measured(rows: Sequence[Row], metrics: Sequence[MetricColumn], margin: bool = True) -> Columns:
    """The columns in which at least one row has a value."""
    found = {metric.heading: [metric.text(row, margin) for row in rows] for metric in metrics}
    return {name: [text or "-" for text in texts] for name, texts in found.items() if any(texts)}


def _time_to_target(row: Row, margin: bool) -> str:
    if (found := row.metric(TO_TARGET.metric)) is None:
        return "-" if row.reached_target is None else "not reached"
    if row.reached_target:
        return TO_TARGET.text(row, margin) or "-"
    return f"{TO_TARGET.format(found.mean)} ({found.count}/{len(row.ok_trials)})"


def row_labels(comparison: Comparison) -> list[str]:
    return [row.label + "!" * row.failed_check for row in comparison.rows]


def captions(comparison: Comparison) -> list[str]:
    """Sentences that explain the table's marks and columns."""
    found = []
    if comparison.is_repeated:
        counts = sorted({row.speed.count for row in comparison.rows if row.speed})
        count = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
        found.append(f"Means of {count} processes; ± is the 95% interval.")
    if comparison.tuning and comparison.tuning.front:
        found.append("front: no other setting was both faster and smaller.")
    if not comparison.tuning and any(row.metric(TO_TARGET.metric) for row in comparison.rows):
        found.append("Time to target includes warm-up and compiling, but not evaluation.")
    if any(row.failed_check for row in comparison.rows):
        found.append("! marks a row that failed the check against the CPU.")
    return found


def sweep_legend(comparison: Comparison) -> list[str]:
    """Which sweep each letter stands for."""
    names = {row.letter: comparison.sweep_name(row.sweep) for row in comparison.rows if row.letter}
    return [f"{letter}: {name}" for letter, name in names.items()]
