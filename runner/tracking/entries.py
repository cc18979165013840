"""Converts our records to MLflow's params, metrics and tags."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from mlflow.entities import Metric, Param, RunTag

from runner.records.recipe import Check
from runner.records.result import RESUMABLE, Event, Result, Scores, flatten, spell

_HEADLINE = ("samples_per_second", "val_accuracy", "peak_memory_mb", "step_ms")
MAX_KEY_LENGTH, MAX_VALUE_LENGTH = 250, 5000

T = TypeVar("T")


def params(settings: Mapping[str, Any]) -> list[Param]:
    """Nulls are left out: the trial may fill them in later, and MLflow cannot change a param."""
    return [
        Param(key, text(spell(value)))
        for key, value in _with_valid_keys(flatten(settings)).items()
        if value is not None and not key.startswith(("dataset.download.", "tracking."))
    ]


def tags(values: Mapping[str, str | None]) -> list[RunTag]:
    return [RunTag(key, text(value)) for key, value in _with_valid_keys(values).items() if value]


def text(value: str, max_length: int = MAX_VALUE_LENGTH) -> str:
    """Text that every store accepts. PostgreSQL refuses NUL, and UTF-8 has no lone surrogates."""
    return re.sub(r"[\0\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", value)[:max_length]


def published(checks: Iterable[Check]) -> dict[str, str]:
    """Tags for each figure of a recipe, such as `verdict.val_accuracy`: `matches: within 99 to 99.3`."""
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
    for name, value in _with_valid_keys(named).items():
        yield Metric(name, value, int(event.time * 1000), event.step)


def summary(result: Result, timestamp_ms: int) -> list[Metric]:
    if result.status in RESUMABLE:
        return []  # The trial may be resumed, and MLflow cannot delete a metric.
    values = _scores(result.scores) | result.metrics.model_dump(exclude_none=True)
    if result.best:
        # `best_val_loss` is the lowest loss of all, which need not be that of the best weights.
        values |= _scores(result.best.scores, "best/") | {"best/steps": result.best.steps}
    if "peak_memory_bytes" in values:
        values["peak_memory_mb"] = values["peak_memory_bytes"] / 1e6
    # The prefix keeps a trial that failed from topping a list sorted by speed.
    prefix = "" if result.status == "ok" else "failed/"
    return figures({prefix + name: value for name, value in values.items()}, timestamp_ms)


def figures(values: Mapping[str, float], timestamp_ms: int) -> list[Metric]:
    """Metrics for the table. They all have step 0, so a later value replaces an earlier one."""
    values = _with_valid_keys(values)
    names = sorted(values, key=lambda name: _HEADLINE.index(name) if name in _HEADLINE else len(_HEADLINE))
    return [Metric(name, _rounded(values[name]), timestamp_ms, 0) for name in names]


def _scores(scores: Scores, prefix: str = "") -> dict[str, float]:
    return {
        f"{prefix}{part}_{name}": score
        for part, values in scores.items()
        for name, score in values.items()
        if score is not None
    }


def _with_valid_keys(values: Mapping[str, T]) -> dict[str, T]:
    """Names that would share a key, such as `acc@1` and `acc#1`, get a number so that neither is lost."""
    renamed: dict[str, T] = {}
    for name, value in values.items():
        key, number = valid_key(name), 1
        while key in renamed:
            number += 1
            key = f"{valid_key(name)[: MAX_KEY_LENGTH - 10]}_{number}"
        renamed[key] = value
    return renamed


def valid_key(name: str) -> str:
    """Replace what MLflow refuses in a key with `_`. One bad key would fail its whole batch."""
    key = re.sub(r"[^\w.\-/ ]", "_", name)[:MAX_KEY_LENGTH] or "_"
    # A key must also be a normalised relative path, with no empty, `.` or `..` part.
    key = re.sub(r"^/|(?<=/)/|/$", "_", key)
    return re.sub(r"^\.(?=\.)|(?<![^/])\.(?=\.?(/|$))", "_", key)


def _rounded(value: float) -> float:
    return value if isinstance(value, int) else float(f"{value:.5g}")
