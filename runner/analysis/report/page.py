"""Fills in templates/report.html. Each section has a template there, and gets its values from `render`."""

import os
import re
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jinja2

from runner.analysis import columns, machines, notes, reproduction_tables
from runner.analysis.captions import captions, energy_captions
from runner.analysis.comparison import Comparison, Row, letter
from runner.analysis.findings import chosen_tasks, findings, shared_settings
from runner.analysis.provenance import code_diffs
from runner.analysis.report import standing
from runner.analysis.report.drawing import Panel
from runner.analysis.report.front_chart import front_chart
from runner.analysis.report.library import packed_plotly
from runner.analysis.report.parallel_chart import parallel_chart
from runner.analysis.report.predictions import predictions_by_task
from runner.analysis.report.scores import score_tables
from runner.analysis.report.setting_charts import setting_charts
from runner.analysis.report.trial_charts import curve_charts
from runner.analysis.stored import StoredSweep, Trial
from runner.common.locks import is_held
from runner.common.text import format_bytes, format_command, format_number
from runner.records.files import replacing
from runner.records.profile import Layer, Profile
from runner.records.result import RESUMABLE

_SETTINGS = re.compile(r"((?:[\w.]+=\S*[^\s.,:;)] )*[\w.]+=\S*[^\s.,:;)])")


def write_report(comparison: Comparison, file: Path) -> None:
    page = render(comparison, file.parent)
    with replacing(file) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")


def render(comparison: Comparison, folder: Path | None = None) -> str:
    """The page of one sweep or several. Its links to files start from `folder`, by default the sweep's."""
    sweeps = comparison.sweeps
    recipe = sweeps[0].record.recipe if len(sweeps) == 1 else None
    return _template(comparison, folder or sweeps[0].folder.path).render(
        **_learning(comparison),
        plotly=packed_plotly(),
        comparison=comparison,
        sweeps={letter(n) if sweeps[1:] else "": sweep for n, sweep in enumerate(sweeps)},
        shared_settings=shared_settings(comparison),
        findings=findings(comparison),
        sweep_warnings=notes.sweep_warnings(comparison),
        code_diffs=list(code_diffs(comparison)),
        recipe=recipe,
        recipe_headline=recipe and reproduction_tables.headline(recipe),
        recipe_blocks=recipe and reproduction_tables.blocks(recipe, comparison),
        labels=columns.row_labels(comparison),
        settings=columns.setting_columns(comparison),
        figures=columns.metric_columns(comparison),
        efficiency=columns.efficiency_columns(comparison),
        captions=captions(comparison, with_energy_method=bool(comparison.tuning)),
        energy_captions=list(energy_captions(comparison.rows)),
        failures=notes.by_sentence(comparison, lambda trial: filter(None, [trial.result.reason])),
        profiles=list(_profiled(comparison)),
        warnings=notes.trial_warnings(comparison),  # After `_learning`, which can find damaged files.
        machine=machines.gather(comparison, lambda e: machines.hardware(e) | machines.software(e)),
        memory_methods=sorted({method for t in comparison.trials if (method := t.result.memory_method)}),
    )


def _learning(comparison: Comparison) -> dict[str, object]:
    """The parts that `tune` lacks, because its probes are too short to have learned anything."""
    if tuning := comparison.tuning:
        absent = dict.fromkeys(("parallel_chart", "curve_charts"), Panel())
        empty = dict.fromkeys(("scores", "tasks", "predictions"), ())
        return {"setting_charts": front_chart(comparison, tuning), **absent, **empty}
    return {
        "setting_charts": setting_charts(comparison),
        "parallel_chart": parallel_chart(comparison),
        "curve_charts": curve_charts(comparison),
        "scores": list(score_tables(comparison)),
        "tasks": chosen_tasks(comparison),
        "predictions": predictions_by_task(comparison),
    }


def _template(comparison: Comparison, folder: Path) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "bytes": format_bytes,
        "number": lambda value: "-" if value is None else format_number(value),
        "percent": lambda share: "-" if share is None else f"{share:.1%}",
        "date": lambda seconds: time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(seconds)),
        "split_at_settings": _SETTINGS.split,  # Every other part is a run of key=value.
        "from_page": lambda file: os.path.relpath(file, folder.resolve()),
        "slowest_layers": _slowest_layers,
        "mark": standing.mark,
        "tier": standing.tier,
        "row_title": partial(standing.title, comparison),
        "score_text": _score_text,
        "progress": partial(notes.progress, comparison),
        "resume_command": _resume_command,
        "repeat_command": _repeat_command,
    }
    return environment.get_template("report.html")


def _repeat_command(sweep: StoredSweep) -> str:
    # Leave the output folder out, because it now holds this sweep.
    folders = ("hydra.sweep.dir=", "hydra.run.dir=")
    first = [word for word in sweep.record.arguments if not word.startswith(folders)]
    return "\n".join(map(format_command, [first, *(["extend", *more] for more in sweep.record.extensions)]))


def _resume_command(sweep: StoredSweep) -> str | None:
    if sweep.record.status == "running" and is_held(sweep.folder.marker):
        return None
    was_stopped = not sweep.tuning and any(trial.result.status in RESUMABLE for trial in sweep.trials)
    return format_command(["resume", sweep.folder.argument]) if was_stopped or not sweep.is_complete else None


def _score_text(row: Row) -> str:
    if not (row.monitor and (text := columns.score_column(row.monitor.name).text(row))):
        return ""
    return f": {row.monitor.name} {text}"


def _profiled(comparison: Comparison) -> Iterator[tuple[Row, Trial]]:
    for row in comparison.rows:
        if trial := next((trial for trial in row.trials if trial.profile), None):
            yield row, trial


def _slowest_layers(profile: Profile) -> list[Layer]:
    return sorted(profile.layers, key=lambda layer: -layer.forward_ms - layer.backward_ms)[:10]
