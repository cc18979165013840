"""The columns of a comparison as text, shared by the terminal, Markdown and the report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from runner.analysis.comparison import Comparison, Row
from runner.analysis.statistics import Estimate
from runner.common.text import format_bytes, format_number
from runner.records.result import Result
from runner.spec.scores import ScoreName

# Up to this factor, an interval on a log scale is so nearly symmetric that ± describes it.
_SYMMETRIC_FACTOR = 1.25
# Beyond this factor an interval says only that there were too few runs, and a mark stands for it.
_USEFUL_FACTOR = 3
TOO_WIDE = "±?"
SCORE_VERDICT = "val verdict"
TIMES_OR_DIVIDED = "\N{MULTIPLICATION SIGN}/\N{DIVISION SIGN}"


class Cell(str):
    """A figure's text, with the number by which the report sorts it."""

    value: float

    @classmethod
    def of(cls, text: str, value: float) -> "Cell":
        cell = cls(text)
        cell.value = value
        return cell


@dataclass(frozen=True)
class MetricColumn:
    """How one metric is shown."""

    heading: str
    metric: str
    format: Callable[[float], str]
    shows_margin: bool = False
    is_score: bool = False

    def text(self, row: Row, margin: bool = True) -> str | None:
        found = row.metric(self.metric)
        if found is None:
            return None
        text = ">=" * self.is_lower_bound(row) + self.format(found.mean)
        if margin and self.has_interval(row):
            if self.is_too_wide(found):
                text += f" {TOO_WIDE}"
            else:
                text += _absolute_margin(found, text) if self.is_score else _relative_margin(found)
        return Cell.of(text, found.mean)

    def has_interval(self, row: Row) -> bool:
        # Repeats share their seed, so their spread would understate how much a score varies.
        return row.planned_draws > 1 if self.is_score else self.shows_margin

    def is_too_wide(self, found: Estimate) -> bool:
        """A score may lie near 0, as a correlation does, so its interval is also held against its range."""
        known = ScoreName.parse(self.metric.partition("_")[2]).known if self.is_score else None
        if known and known.higher_is_better:  # These end at 1.
            return (found.margin or 0) > max(0.5, -found.mean)
        return (found.margin or 0) > abs(found.mean) * (_USEFUL_FACTOR - 1 if found.is_log else 1)

    def is_lower_bound(self, row: Row) -> bool:
        if self in (ENERGY, POWER):
            return any(result.energy_lacks for result in with_energy(row))
        return self is MEMORY and row.memory_is_lower_bound


def _relative_margin(found: Estimate) -> str:
    if not (found.is_log and found.margin):
        return ""
    if (factor := 1 + found.margin / found.mean) > _SYMMETRIC_FACTOR:
        return f" {TIMES_OR_DIVIDED}{factor:.1f}"
    return f" ±{factor - 1:.{1 if factor < 1.0995 else 0}%}"


def _absolute_margin(found: Estimate, mean: str) -> str:
    """In the unit of the mean, and to as many decimals. For a percentage these are points."""
    if found.margin is None:
        return ""
    if "e" in mean:
        return f" ±{found.margin:.1e}"
    decimals = len(mean.rstrip("%").partition(".")[2])
    return f" ±{found.margin * (100 if mean.endswith('%') else 1):,.{decimals}f}"


def score_column(name: str, part: str = "val") -> MetricColumn:
    """The column of a score, such as `rmse`, on the validation or the test set."""
    return MetricColumn(
        f"{part} {name}", f"{part}_{name}", _SCORE_FORMATS.get(name, format_number), is_score=True
    )


_SCORE_FORMATS: dict[str, Callable[[float], str]] = dict.fromkeys(
    ("accuracy", "balanced_accuracy", "top5_accuracy"), "{:.1%}".format
)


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
ACCURACY, PERPLEXITY, LOSS = map(score_column, ("accuracy", "perplexity", "loss"))
TO_TARGET = MetricColumn("to target", "time_to_target_seconds", _seconds, shows_margin=True)
LATENCY = MetricColumn("p50 ms", "latency_ms_p50", format_number, shows_margin=True)
LATENCY_95, LATENCY_99 = (MetricColumn(f"p{n} ms", f"latency_ms_p{n}", format_number) for n in (95, 99))
ERROR = MetricColumn("vs fp32", "relative_error", lambda error: f"{error:.1e}" if error else "0")
SAME = MetricColumn("same answers", "same_predictions", "{:.1%}".format)
COMPILING = MetricColumn("compiling", "compile_seconds", _seconds)
FLOPS = MetricColumn("FLOP/s", "flops_per_second", _with_prefix)
CEILING = MetricColumn("of ceiling", "ceiling_share", "{:.1%}".format)
ENERGY = MetricColumn("J/sample", "joules_per_sample", format_number, shows_margin=True)
POWER = MetricColumn("watts", "mean_watts", format_number)

Columns = dict[str, list[str]]


def score_columns(comparison: Comparison) -> list[MetricColumn]:
    """The validation scores that the tables show."""
    return list(map(score_column, comparison.main_scores))


def setting_columns(comparison: Comparison) -> Columns:
    keys = comparison.keys or ["model"]
    return {key: [row.value(key) for row in comparison.rows] for key in keys}


def metric_columns(comparison: Comparison, brief: bool = False) -> Columns:
    """A failed row shows its status in place of its speed. `brief` selects what fits a terminal."""
    rows = comparison.rows

    def measured(*metrics: MetricColumn) -> Columns:
        return _measured(rows, metrics, not brief)

    columns = {SPEED.heading: [SPEED.text(row) or "-" if row.status == "ok" else row.status for row in rows]}
    if tuning := comparison.tuning:  # A probe is too short for its scores to mean anything.
        columns |= ({} if brief else measured(TOKENS, STEP)) | measured(MEMORY)
        columns |= measured(ENERGY, POWER) if tuning.objective != "speed" else {}
        return columns | {"tune": [tuning.place(row.trials[0].number) or "" for row in rows]}
    columns |= _against_reference(comparison)
    if not brief:
        if any(len(row.trials) > row.planned_draws for row in rows):
            columns["runs"] = [f"{len(row.ok_trials)}/{len(row.trials)}" for row in rows]
        columns |= measured(TOKENS, STEP)
    columns |= measured(LATENCY, LATENCY_99) if brief else measured(LATENCY, LATENCY_95, LATENCY_99)
    columns[MEMORY.heading] = [MEMORY.text(row, not brief) or "-" for row in rows]
    columns |= score_table(comparison, brief)
    if any(row.reached_target is not None for row in rows):
        columns[TO_TARGET.heading] = [_time_to_target(row, not brief) for row in rows]
    return columns | measured(COMPILING)


def score_table(comparison: Comparison, brief: bool = False) -> Columns:
    """The scores on the validation and the test set, after the number of seeds and folds behind them."""
    rows, names = comparison.rows, comparison.main_scores
    if comparison.tuning:
        return {}
    shown = [score_column(name, part) for name in names for part in ("val", "test")]
    counts = {"n": list(map(_draws, rows))} if any(row.planned_draws > 1 for row in rows) else {}
    deviations = [ERROR] if brief else [ERROR, SAME]
    verdicts = _verdict_column(comparison, SCORE_VERDICT, comparison.score_verdicts)
    further = deviations if brief and names else [LOSS, *deviations]
    return counts | _measured(rows, shown[:1]) | verdicts | _measured(rows, [*shown[1:], *further])


def _draws(row: Row) -> str:
    return str(row.ok_draws) if row.is_whole else f"{row.ok_draws}/{row.planned_draws}"


def _against_reference(comparison: Comparison) -> Columns:
    pairs = [(row, comparison.reference(row)) for row in comparison.rows]
    ratios = [row.ratio_to(other) for row, other in pairs]
    columns = {"ratio": [Cell.of(f"{ratio:.2f}x", ratio) if ratio else "-" for ratio in ratios]}
    return columns | _verdict_column(comparison, "verdict", comparison.speed_verdicts)


def _verdict_column(comparison: Comparison, heading: str, verdicts: Mapping[Row, str]) -> Columns:
    cells = [
        verdicts.get(row, "baseline" if row is comparison.reference(row) else "-") for row in comparison.rows
    ]
    return {heading: cells} if verdicts else {}


def efficiency_columns(comparison: Comparison) -> Columns:
    return {} if comparison.tuning else _measured(comparison.rows, (FLOPS, CEILING, ENERGY, POWER))


def energy_columns(comparison: Comparison) -> Columns:
    """For the terminal. `tune` has those that it aims at among its own columns."""
    return {} if comparison.tuning else _measured(comparison.rows, (ENERGY, POWER), margin=False)


def mixes_memory_methods(rows: Sequence[Row]) -> bool:
    """RSS also holds libraries and freed blocks, which an allocator's peak leaves out."""
    methods = (trial.result.memory_method for row in rows for trial in row.ok_trials)
    return len({"RSS" in method for method in methods if method}) > 1


def with_energy(row: Row) -> list[Result]:
    return [trial.result for trial in row.timed_trials if trial.result.energy_basis]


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
    return [
        row.label + "!" * row.failed_check + "?" * is_at_chance(row) + "~" * row.is_busy
        for row in comparison.rows
    ]


def is_at_chance(row: Row) -> bool:
    return row.learned is False and not row.sweep.tuning


def sweep_legend(comparison: Comparison) -> list[str]:
    """Which sweep each letter stands for."""
    names = {row.letter: comparison.sweep_name(row.sweep) for row in comparison.rows if row.letter}
    return [f"{letter}: {name}" for letter, name in names.items()]
