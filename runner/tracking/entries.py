"""From our records to MLflow's params, metrics and saved view."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from mlflow.entities import Metric, Param, RunTag

from runner.records.recipe import Check
from runner.records.result import RESUMABLE, Event, Result, Sweep, flatten, spell
from runner.tracking.locations import sweep_filter

_HEADLINE = ("samples_per_second", "val_accuracy", "peak_memory_mb", "step_ms")
_LONGEST_KEY, _LONGEST_VALUE = 250, 5000


def params(settings: Mapping[str, Any]) -> list[Param]:
    """Without nulls, since a param cannot be changed once the trial has filled it in."""
    return [
        Param(_key(key), spell(value)[:_LONGEST_VALUE])
        for key, value in flatten(settings).items()
        if value is not None and not key.startswith(("dataset.download.", "tracking."))
    ]


def tags(texts: Mapping[str, str | None]) -> list[RunTag]:
    return [RunTag(_key(key), text[:_LONGEST_VALUE]) for key, text in texts.items() if text]


def published(checks: Iterable[Check]) -> dict[str, str]:
    """A tag for each figure of a recipe: `verdict.val_accuracy` is `matches: within 99 to 99.3`."""
    texts = {}
    for check in checks:
        reference = check.reference
        name = reference.metric + (f"_{reference.step}" if reference.step else "")
        texts[f"verdict.{name}"] = f"{check.verdict}: {check.why}"
        texts[f"published.{name}"] = reference.model_dump_json(exclude_defaults=True, exclude={"metric"})
    return texts


def curves(event: Event) -> Iterator[Metric]:
    values = {name: value for name, value in event.values.items() if value is not None}
    if event.kind == "window":
        named = {"speed/samples_per_second": values["samples"] / values["seconds"]}
    elif event.kind == "memory":
        named = {f"memory/{name.removesuffix('_bytes')}_mb": value / 1e6 for name, value in values.items()}
    elif event.kind in ("start", "warmup"):
        named = {}
    else:
        named = {f"{event.kind}/{name}": value for name, value in values.items()}
    for name, value in named.items():
        yield Metric(_key(name), value, int(event.time * 1000), event.step)


def summary(result: Result, timestamp_ms: int) -> list[Metric]:
    if result.status in RESUMABLE:
        return []  # A metric cannot be taken back when the trial goes on.
    values = result.metrics.model_dump(exclude_none=True)
    if "peak_memory_bytes" in values:
        values["peak_memory_mb"] = values["peak_memory_bytes"] / 1e6
    if result.status != "ok":
        # Or a trial that learned nothing could top a list sorted by speed.
        values = {f"failed/{name}": value for name, value in values.items()}
    names = sorted(values, key=lambda name: _HEADLINE.index(name) if name in _HEADLINE else len(_HEADLINE))
    return [Metric(name, _rounded(values[name]), timestamp_ms, 0) for name in names]


def saved_view(sweep: Sweep) -> str:
    """The sweep's runs in order, with the columns that matter. The UI's default list has none."""
    columns = [
        *(f"params.`{_key(key)}`" for key in sweep.keys),
        *(f"metrics.`{name}`" for name in _HEADLINE),
        "tags.`status`",
        "tags.`verdict`",
        *["tags.`tune`"] * (sweep.arguments[:1] == ["tune"]),
    ]
    view = {"searchFilter": sweep_filter(sweep), "orderByKey": "attributes.start_time", "orderByAsc": True}
    return json.dumps({**view, "selectedColumns": columns})


def _key(name: str) -> str:
    return re.sub(r"[^\w.\-/ ]", "_", name)[:_LONGEST_KEY]


def _rounded(value: float) -> float:
    return value if isinstance(value, int) else float(f"{value:.5g}")
