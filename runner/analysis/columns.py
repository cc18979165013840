"""The columns of a comparison as text, shared by the terminal, Markdown and the report."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from runner.analysis.comparison import Comparison, Row
from runner.analysis.statistics import Estimate
from runner.common.text import format_bytes, format_number, some_of
from runner.records.result import Result
from runner.records.scores import is_judged_by_best

# Up to this factor, an interval on a log scale is so nearly symmetric that ± describes it.
_SYMMETRIC_FACTOR = 1.25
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
        # Repeats share their seed, so their spread would understate how much a score varies.
        if margin and self.is_score and row.planned_draws > 1:
            text += _absolute_margin(found, text)
        elif margin and self.shows_margin:
            text += _relative_margin(found)
        return Cell.of(text, found.mean)

    def is_lower_bound(self, row: Row) -> bool:
        if self in (ENERGY, POWER):
            return any(result.energy_lacks for result in _with_energy(row))
        return self is MEMORY and row.memory_is_lower_bound


def _relative_margin(found: Estimate) -> str:
    if not (found.is_log and found.margin):
        return ""
    if (factor := 1 + found.margin / found.mean) > _SYMMETRIC_FACTOR:
        return f" {TIMES_OR_DIVIDED}{factor:.1f}" if factor < 9.95 else f" {TIMES_OR_DIVIDED}>10"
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
    return counts | _measured(rows, [*shown, *deviations] if brief and names else [*shown, LOSS, *deviations])


def _draws(row: Row) -> str:
    return str(row.ok_draws) if row.is_whole else f"{row.ok_draws}/{row.planned_draws}"


def _against_reference(comparison: Comparison) -> Columns:
    pairs = [(row, comparison.reference(row)) for row in comparison.rows]
    ratios = [row.ratio_to(other) for row, other in pairs]
    columns = {"ratio": [Cell.of(f"{ratio:.2f}x", ratio) if ratio else "-" for ratio in ratios]}
    if any(row.verdict_against(other) for row, other in pairs):
        columns["verdict"] = [
            "baseline" if row is other else row.verdict_against(other) or "-" for row, other in pairs
        ]
    return columns


def efficiency_columns(comparison: Comparison) -> Columns:
    return {} if comparison.tuning else _measured(comparison.rows, (FLOPS, CEILING, ENERGY, POWER))


def energy_columns(comparison: Comparison) -> Columns:
    """For the terminal. `tune` has those that it aims at among its own columns."""
    return {} if comparison.tuning else _measured(comparison.rows, (ENERGY, POWER), margin=False)


def _with_energy(row: Row) -> list[Result]:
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
        row.label + "!" * row.failed_check + "?" * _is_at_chance(row) + "~" * row.is_busy
        for row in comparison.rows
    ]


def _is_at_chance(row: Row) -> bool:
    return row.learned is False and not row.sweep.tuning


def captions(comparison: Comparison, with_ratios: bool = True) -> list[str]:
    """Sentences that explain the table's marks and columns."""
    found = list(_interval_captions(comparison))
    if with_ratios and len(comparison.sweeps) > 1:
        found.append("Each ratio is against the row's twin in A.")
    if not comparison.tuning and any(is_judged_by_best(trial.result) for trial in comparison.trials):
        found.append("With patience, the scores are those of the best evaluation.")
    if comparison.tuning and comparison.tuning.front:
        found.append("front: no other setting was both faster and smaller.")
    if not comparison.tuning and any(row.metric(TO_TARGET.metric) for row in comparison.rows):
        found.append("Time to target includes warm-up and compiling, but not evaluation.")
    if any(row.metric(ERROR.metric) for row in comparison.rows):
        found.append("vs fp32: the outputs' relative distance from those of plain fp32.")
    if not comparison.tuning or comparison.tuning.objective != "speed":
        found += _energy_captions(comparison.rows)
    if any(row.failed_check for row in comparison.rows):
        found.append("! marks a row that failed the check against the CPU.")
    if any(map(_is_at_chance, comparison.rows)):
        found.append("? marks a row that learned nothing.")
    if any(row.is_busy for row in comparison.rows):
        found.append("~ marks a row that was timed on a busy machine.")
    if left_out := sum(len(row.ok_trials) - len(row.timed_trials) for row in comparison.rows):
        found.append(f"The timings leave out {left_out} of the runs, in which the machine was busy.")
    return found


def _energy_captions(rows: Sequence[Row]) -> Iterator[str]:
    labels: dict[str, dict[str, None]] = defaultdict(dict)
    for row in rows:
        for result in _with_energy(row):
            labels[result.energy_method or "NVML: GPU"][f"#{row.label}"] = None
    if labels:
        methods = (
            f"{name} ({some_of([*at], 3)})" if len(labels) > 1 else name for name, at in labels.items()
        )
        yield f"Energy is from {'; '.join(methods)}. It includes other programs' use."
    if lacking := dict.fromkeys(part for row in rows for r in _with_energy(row) for part in r.energy_lacks):
        yield f">= marks a partial sum of energy. Missing or stalled: {', '.join(lacking)}."


def _interval_captions(comparison: Comparison) -> Iterator[str]:
    """What the means and their intervals are."""
    rows = comparison.rows
    if comparison.is_repeated:
        count = _span(row.speed.count for row in rows if row.speed)
        is_wide = any(
            TIMES_OR_DIVIDED in (c.text(row) or "") for row in rows for c in (SPEED, MEMORY, TO_TARGET)
        )
        marks = f"± or {TIMES_OR_DIVIDED}" if is_wide else "±"
        yield f"Geometric means of {count} processes; {marks} is the 95% interval."
    if seeded := [len(row.seeds) for row in rows if len(row.seeds) > 1 and not row.folds]:
        yield f"Scores are means of {_span(seeded)} seeds, with Student's 95% interval in the score's unit."
    if folded := [row.folds for row in rows if row.folds]:
        yield (
            f"Scores are means of {_span(folded)} folds, with a 95% interval in the score's unit, "
            "widened for the training data that folds share (Nadeau and Bengio)."
        )


def _span(counts: Iterable[int]) -> str:
    low, *others = sorted(set(counts))
    return f"{low} to {others[-1]}" if others else str(low)


def sweep_legend(comparison: Comparison) -> list[str]:
    """Which sweep each letter stands for."""
    names = {row.letter: comparison.sweep_name(row.sweep) for row in comparison.rows if row.letter}
    return [f"{letter}: {name}" for letter, name in names.items()]
