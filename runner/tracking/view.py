"""The saved view that a link opens: the table's columns and groups, and the first charts.

MLflow's own view has no param or metric column. The fields are those that its UI writes for a saved view.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from runner.records.result import Sweep, spell
from runner.tracking import labels
from runner.tracking.entries import valid_key
from runner.tracking.locations import view_filter, view_key
from runner.tracking.progress import TrackedTrial

# Widths in pixels. The table gets this much of a window of 1280, beside MLflow's sidebar and tick boxes.
_TABLE_WIDTH = 953
_CHARACTER, _PADDING = 6.5, 38
_NAME_WIDTHS = (150, 400)
_MAX_SETTING_WIDTH = 210
_OUTCOME_WIDTH = 110
# MLflow neither hides nor moves the date, and writes `(average)` after each mean.
_DATE_WIDTH, _MEAN_WIDTH = 40, 150
_NAME, _DATE, _DURATION = "attributes.`Run Name`", "runDateAndNestInfo", "duration"
_FURTHER_FIGURES = ("tokens_per_second", "step_ms", "val_loss", "joules_per_sample", "mean_watts")
_ENERGY_BASIS = ("params.`energy_method`", "tags.`energy_lacks`")
_VERDICTS = ("tags.`speed_verdict`", "tags.`score_verdict`")
# These differ between machines without changing what is measured.
_NOT_SETTINGS = ("data_dir", "dataset.download.", "tracking.", "keras.python", "slurm.", "name")

# The width of each column, in order.
Columns = dict[str, int]


def saved_view(*sweeps: Sweep, trials: Sequence[TrackedTrial] = ()) -> str:
    """The view of these sweeps, as JSON. `trials` are those that have started."""
    is_grouped = labels.are_grouped(trials)
    columns = _columns(sweeps, trials, is_grouped)
    group = {"mode": "tag", "groupByData": view_key(sweeps) if len(sweeps) > 1 else "setting"}
    view = {
        "searchFilter": view_filter(sweeps),
        "orderByKey": "attributes.start_time",
        "orderByAsc": True,
        "selectedColumns": [column for column in columns if column not in (_NAME, _DATE, _DURATION)],
        "columnOrder": list(columns),
        "columnWidths": columns,
        "groupBy": {"aggregateFunction": "average", "groupByKeys": [group]} if is_grouped else None,
        "useGroupedValuesInCharts": False,
        "runsHiddenMode": "SHOW_ALL",
    }
    return json.dumps(view | _charts(trials))


def _columns(sweeps: Sequence[Sweep], trials: Sequence[TrackedTrial], is_grouped: bool) -> Columns:
    """A run's name holds the swept values, so a setting goes behind the figures where both do not fit."""
    first = _first_columns(sweeps, trials, is_grouped)
    figures = {_metric(name): max(_width([name]), _MEAN_WIDTH * is_grouped) for name in _figures(trials)}
    is_tuning = any(sweep.arguments[:1] == ["tune"] for sweep in sweeps)
    verdicts = ({"tags.`tune`": 70} if is_tuning else {}) | {"tags.`outcome`": _OUTCOME_WIDTH}
    settings = _settings(sweeps, trials)
    leading = first | settings | figures | verdicts
    if sum(leading.values()) > _TABLE_WIDTH:
        leading = first | figures | verdicts | settings
    further = [_metric(name) for name in _FURTHER_FIGURES]
    further = [*_VERDICTS, *further, *_ENERGY_BASIS, "tags.`verdict`"]
    rest = {column: _MEAN_WIDTH for column in further if column not in figures}
    return (
        leading | ({"tags.`sweep`": _MAX_SETTING_WIDTH} if len(sweeps) > 1 else {}) | rest | {_DURATION: 90}
    )


def _first_columns(sweeps: Sequence[Sweep], trials: Sequence[TrackedTrial], is_grouped: bool) -> Columns:
    """What identifies a row: the run's name and, among several sweeps, its sweep."""
    name_width = _width(labels.MARK + labels.run_name(trial).removeprefix(labels.MARK) for trial in trials)
    sweep_width = _width(labels.short_names(sweeps, trials).values()) if len(sweeps) > 1 else 0
    if is_grouped:  # A group's row also has the word `Group`, the number of its runs, and its sweep.
        name_width, sweep_width = name_width + 70 + sweep_width, 0
    columns = {_NAME: min(max(name_width, _NAME_WIDTHS[0]), _NAME_WIDTHS[1]), _DATE: _DATE_WIDTH}
    if sweep_width:
        columns[f"tags.`{view_key(sweeps)}`"] = min(sweep_width, _MAX_SETTING_WIDTH)
    return columns


def _figures(trials: Sequence[TrackedTrial]) -> list[str]:
    """The metrics that lead the table: speed, memory, and the score or the latency."""
    found = ["samples_per_second", "peak_memory_mb"]
    for trial in trials:
        if trial.is_inference:
            found += ["latency_ms_p50", "latency_ms_p99"]
        elif name := trial.score_name:
            # With `patience`, a trial is judged by its best weights. Until it ends, only the last are known.
            found += [f"best/val_{name}"] * (trial.config.get("patience") is not None) + [f"val_{name}"]
    # Until a task has named its score, this is the likeliest. MLflow leaves out a column that no run fills.
    return list(dict.fromkeys(found if found[2:] else [*found, "val_accuracy"]))


def _settings(sweeps: Sequence[Sweep], trials: Sequence[TrackedTrial]) -> Columns:
    """The swept settings. With several sweeps, what tells them apart comes first."""
    swept = [key for sweep in sweeps for key in sweep.keys]
    values: dict[str, set[str]] = {key: set() for key in swept}
    for trial in trials:
        settings = trial.settings
        for key in settings if len(sweeps) > 1 else settings.keys() & swept:
            if settings[key] is not None:
                values.setdefault(key, set()).add(spell(settings[key]))
    differing = [key for key in values if len(values[key]) > 1 and not key.startswith(_NOT_SETTINGS)]
    keys = sorted(dict.fromkeys([*swept, *differing]), key=swept.__contains__)
    return {
        f"params.`{valid_key(key)}`": min(_width([key, *values[key]]), _MAX_SETTING_WIDTH) for key in keys
    }


def _charts(trials: Sequence[TrackedTrial]) -> dict[str, Any]:
    """The first section. MLflow adds a chart for every other metric, in the sections that follow."""
    scores = [f"val/{trial.score_name}" for trial in trials if trial.score_name]
    curves = [valid_key(key) for key in dict.fromkeys(["train/loss", "val/loss", *scores])]
    charts = [{"type": "LINE", "metricKey": key, **_line(key, trials)} for key in curves]
    charts += [{"type": "BAR", "metricKey": valid_key(name)} for name in _figures(trials)]
    common = {"metricSectionId": "Overview", "isGenerated": False, "deleted": False}
    sections = ("Overview", "speed", "memory", "train", "val")
    return {
        "compareRunCharts": [{"uuid": chart["metricKey"], **common, **chart} for chart in charts],
        "compareRunSections": [
            {"uuid": n, "name": n, "display": True, "columns": 2, "isReordered": True} for n in sections
        ],
        "isAccordionReordered": True,  # Otherwise MLflow sorts the sections by name.
    }


def _line(curve: str, trials: Sequence[TrackedTrial]) -> dict[str, Any]:
    """If a trial diverged, the axis spans the others, and that trial's curve leaves the chart."""
    line = {
        "xAxisKey": "step",
        "lineSmoothness": 0,
        "useGlobalXaxisKey": True,
        "useGlobalLineSmoothing": True,
    }
    sound = [trial for trial in trials if trial.outcome != "diverged" and not trial.progress.has_run_away]
    ends = [end for trial in sound for end in trial.progress.extents.get(curve, ())]
    if len(sound) == len(trials) or not ends:
        return line
    margin = 0.05 * ((max(ends) - min(ends)) or abs(ends[0]) or 1)
    return line | {"range": {"yMin": min(ends) - margin, "yMax": max(ends) + margin}}


def _metric(name: str) -> str:
    return f"metrics.`{valid_key(name)}`"


def _width(texts: Iterable[str]) -> int:
    return round(_CHARACTER * max(map(len, texts), default=0)) + _PADDING
