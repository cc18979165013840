"""Fills in templates/report.html. Each section has a template there, and gets its values from `render`."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jinja2

from runner.analysis import columns, machines, notes, reproduction_tables
from runner.analysis.classes import ClassScore, class_scores
from runner.analysis.comparison import Comparison, Row
from runner.analysis.findings import findings, shared_settings
from runner.analysis.report import drawing
from runner.analysis.report.front_chart import front_chart
from runner.analysis.report.setting_charts import setting_charts
from runner.analysis.report.trial_charts import confusion_image, curve_charts
from runner.common.text import format_bytes, format_command, format_number
from runner.records.outputs import replacing
from runner.records.profile import Layer, Profile

_MAX_CLASSES_IN_FULL = 20
_MAX_ROWS_WITH_CLASSES = 6
_SETTINGS = re.compile(r"((?:[\w.]+=\S*[^\s.,:;)] )*[\w.]+=\S*[^\s.,:;)])")


@dataclass(frozen=True)
class _Classes:
    row: Row
    scores: list[ClassScore]
    matrix: list[list[int]] | None
    image: drawing.Chart | None


def write_report(comparison: Comparison, file: Path) -> None:
    page = render(comparison)
    with replacing(file) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")


def render(comparison: Comparison) -> str:
    """The page of one sweep."""
    (stored,) = comparison.sweeps
    sweep = stored.record
    # Leave the output folder out of the command to run again, because it now holds this sweep.
    arguments = [
        word for word in sweep.arguments if not word.startswith(("hydra.sweep.dir=", "hydra.run.dir="))
    ]
    with drawing.styled():
        charts = _charts(comparison)
    return _template().render(
        **charts,
        comparison=comparison,
        sweep=sweep,
        started=time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(sweep.started)),
        shared_settings=shared_settings(comparison),
        findings=findings(comparison),
        sweep_warnings=notes.sweep_warnings(comparison),
        recipe_headline=sweep.recipe and reproduction_tables.headline(sweep.recipe),
        recipe_blocks=sweep.recipe and reproduction_tables.blocks(sweep.recipe, comparison),
        labels=columns.row_labels(comparison),
        settings=columns.setting_columns(comparison),
        figures=columns.metric_columns(comparison),
        efficiency=columns.efficiency_columns(comparison),
        captions=columns.captions(comparison),
        failures=notes.by_sentence(comparison, lambda trial: filter(None, [trial.result.reason])),
        profiles=list(_profiles(comparison)),
        warnings=notes.trial_warnings(comparison),  # After `_charts`, which can find damaged files.
        machine=machines.gather(comparison, lambda e: machines.hardware(e) | machines.software(e)),
        memory_methods=sorted({method for t in comparison.trials if (method := t.result.memory_method)}),
        command=format_command(arguments),
    )


def _charts(comparison: Comparison) -> dict[str, object]:
    if tuning := comparison.tuning:  # Probes are too short to have learned anything.
        return {
            "setting_charts": front_chart(comparison, tuning),
            "curve_charts": drawing.Panel(),
            "classes": [],
        }
    return {
        "setting_charts": setting_charts(comparison),
        "curve_charts": curve_charts(comparison),
        "classes": list(_classes(comparison)),
    }


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "bytes": format_bytes,
        "number": lambda value: "-" if value is None else format_number(value),
        "percent": lambda share: "-" if share is None else f"{share:.1%}",
        "split_at_settings": _SETTINGS.split,  # Every other part is a run of key=value.
        "slowest_layers": _slowest_layers,
    }
    return environment.get_template("report.html")


def _classes(comparison: Comparison) -> Iterator[_Classes]:
    """Per-class scores of the most accurate rows, or of the best row alone if there are many classes."""
    rows = [row for row in comparison.rows if row.ok_trials]
    rows.sort(key=lambda row: -found.mean if (found := row.metric("val_accuracy")) else 0)
    for row in rows[:_MAX_ROWS_WITH_CLASSES]:
        if (confusion := row.ok_trials[0].read_confusion()) is None:
            continue
        scores = class_scores(confusion)
        if len(scores) > _MAX_CLASSES_IN_FULL:
            scores.sort(key=lambda score: (score.f1 is None, score.f1))
            yield _Classes(row, scores, None, confusion_image(confusion))
            return
        counts, indices = {(truth, guess): n for truth, guess, n in confusion.counts}, range(len(scores))
        yield _Classes(row, scores, [[counts.get((i, j), 0) for j in indices] for i in indices], None)


def _profiles(comparison: Comparison) -> Iterator[tuple[Row, Profile]]:
    for row in comparison.rows:
        if profile := next((trial.profile for trial in row.trials if trial.profile), None):
            yield row, profile


def _slowest_layers(profile: Profile) -> list[Layer]:
    return sorted(profile.layers, key=lambda layer: -layer.forward_ms - layer.backward_ms)[:10]
