"""A comparison as JSON, CSV and Markdown. Each format escapes the user's text."""

import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from runner.analysis import columns, machines, notes
from runner.analysis.captions import captions
from runner.analysis.comparison import Comparison, Row
from runner.analysis.findings import key_findings, shared_settings
from runner.common.spreadsheet import as_text_cell
from runner.records.result import spell

_ALWAYS = ("samples_per_second", "step_ms", "peak_memory_bytes", "val_accuracy", "val_loss")
_IF_MEASURED = (
    *("tokens_per_second", "val_perplexity", "time_to_target_seconds", "compile_seconds"),
    *("flops_per_second", "ceiling_share", "joules_per_sample", "mean_watts"),
)
# Markdown's special characters. An underscore inside a word needs no escape.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|^#(?=#* )|(?<![^\W_])_|_(?![^\W_])")


def records(comparison: Comparison) -> list[dict[str, Any]]:
    """A flat record per row, all with the same fields, at full precision."""
    rows, reference, tuning = comparison.rows, comparison.reference, comparison.tuning
    optional = [*dict.fromkeys(name for trial in comparison.trials for name in trial.scores), *_IF_MEASURED]
    metrics = [*_ALWAYS, *(name for name in optional if any(row.metric(name) for row in rows))]
    has_target = any(row.target is not None for row in rows)
    facts = [_facts(row) for row in rows]
    names = dict.fromkeys(name for found in facts for name in found)
    differing = [name for name in names if len({found[name] for found in facts if name in found}) > 1]
    return [
        {
            "sweep": comparison.sweep_name(row.sweep),
            "trials": [trial.number for trial in row.trials],
            **{key: row.settings.get(key) for key in comparison.keys},
            **{f"environment.{name.lower().replace(' ', '_')}": found.get(name) for name in differing},
            "status": row.status,
            **({"tune": tuning.place(row.trials[0].number)} if tuning else {}),
            "ok_trials": len(row.ok_trials),
            "seeds": row.seeds,
            "n": row.ok_draws,
            "n_planned": row.planned_draws,
            "ranked_by": row.monitor and f"val_{row.monitor.name}",
            "baseline": row is reference(row),
            **({"twin": _twin(comparison, row)} if len(comparison.sweeps) > 1 else {}),
            "ratio": row.ratio_to(reference(row)),
            "verdict": comparison.speed_verdicts.get(row),
            "score_verdict": comparison.score_verdicts.get(row),
            **{field: value for name in metrics for field, value in _with_interval(row, name).items()},
            **({"reached_target": row.reached_target} if has_target else {}),
            "sweep_wall_seconds": row.sweep.record.wall_seconds,
            "learned": row.learned,
            "memory_is_lower_bound": row.memory_is_lower_bound,
            **(_energy_basis(row) if "joules_per_sample" in metrics else {}),
            "busy": row.is_busy,
            "failed_check": row.failed_check,
            "slowdown": max((trial.slowdown for trial in row.trials if trial.slowdown), default=None),
            "reason": " ".join(row.reasons) or None,
            "warnings": list(dict.fromkeys(text for t in row.trials for text in notes.warnings_of(t))),
        }
        for row, found in zip(rows, facts, strict=True)
    ]


def verdict_tags(comparison: Comparison) -> dict[int, dict[str, str]]:
    """For MLflow, by trial number. Every row gets the tag, so that none keeps an earlier verdict."""
    figures = columns.metric_columns(comparison, brief=True)
    tags: dict[int, dict[str, str]] = defaultdict(dict)
    for tag, heading in (("speed_verdict", "verdict"), ("score_verdict", columns.SCORE_VERDICT)):
        for row, verdict in zip(comparison.rows, figures.get(heading, ()), strict=False):
            for trial in row.trials:
                tags[trial.number][tag] = verdict
    return tags


def as_json(comparison: Comparison) -> str:
    return json.dumps(records(comparison), indent=2, allow_nan=False, default=str) + "\n"


def as_csv(comparison: Comparison) -> str:
    rows, text = records(comparison), io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_csv_cell, rows[0]))
    for row in rows:
        row |= {name: " ".join(map(str, row[name])) for name in ("trials", "seeds", "warnings")}
        writer.writerow(map(_csv_cell, row.values()))
    return text.getvalue()


def as_markdown(comparison: Comparison) -> str:
    names = {"#": columns.row_labels(comparison), **columns.setting_columns(comparison)}
    figures = columns.metric_columns(comparison) | columns.efficiency_columns(comparison)
    table = [
        _markdown_row([*names, *figures]),
        "|" + " --- |" * len(names) + " ---: |" * len(figures),
        *map(_markdown_row, zip(*names.values(), *figures.values(), strict=True)),
    ]
    sentences = [
        *columns.sweep_legend(comparison),
        *captions(comparison),
        *key_findings(comparison),
        *notes.diagnoses(comparison),
        *notes.sweep_warnings(comparison),
        *notes.trial_notes(comparison),
    ]
    common = shared_settings(comparison)
    blocks = [
        common and f"Common to all: {_markdown(common)}",
        "\n".join(table),
        "\n".join(f"- {_markdown(sentence)}" for sentence in sentences),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _twin(comparison: Comparison, row: Row) -> int | None:
    twin = comparison.reference(row)
    return twin.trials[0].number if twin and twin is not row else None


def _energy_basis(row: Row) -> dict[str, object]:
    methods = dict.fromkeys(filter(None, (trial.result.energy_method for trial in row.timed_trials)))
    return {
        "energy_method": "; ".join(methods) or None,
        "energy_is_partial": columns.ENERGY.is_lower_bound(row),
    }


def _facts(row: Row) -> machines.Facts:
    environment = (row.ok_trials or row.trials)[0].result.environment
    return machines.hardware(environment) | machines.software(environment)


def _with_interval(row: Row, metric: str) -> dict[str, float | None]:
    found = row.metric(metric)
    low, high = (found and found.interval) or (None, None)
    return {metric: found.mean if found else None, f"{metric}_low": low, f"{metric}_high": high}


def _csv_cell(value: Any) -> str:
    text = "" if value is None else spell(value)
    return as_text_cell(text) if isinstance(value, str) else text


def _markdown_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(_markdown, cells))} |"


def _markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
