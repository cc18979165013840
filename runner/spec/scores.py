"""The settings that add scores, and that choose the one to follow."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from pydantic import field_validator, model_validator

from runner.common.text import did_you_mean
from runner.spec.components import Component
from runner.spec.task_traits import TargetKind
from runner.spec.values import Count, Settings


@dataclass(frozen=True)
class KnownScore:
    higher_is_better: bool
    # The kinds of target for which `metrics` can add it.
    added_for: tuple[TargetKind, ...] = ()
    # The kinds whose built-in task reports it anyway.
    built_into: tuple[TargetKind, ...] = ()

    def suits(self, kind: TargetKind) -> bool:
        return kind in self.added_for or kind in self.built_into


_COUNTED: tuple[TargetKind, ...] = ("classes", "labels", "masks", "tokens")
_EXCLUSIVE: tuple[TargetKind, ...] = ("classes", "masks", "tokens")
_NUMBERS: tuple[TargetKind, ...] = ("numbers",)

KNOWN_SCORES = {
    "loss": KnownScore(False, built_into=(*_COUNTED, *_NUMBERS)),
    "accuracy": KnownScore(True, _COUNTED, built_into=("classes", "tokens")),
    "top5_accuracy": KnownScore(True, ("classes", "tokens")),
    "balanced_accuracy": KnownScore(True, built_into=("classes",)),
    "exact_match": KnownScore(True, ("labels",), built_into=("labels",)),
    "precision": KnownScore(True, _COUNTED),
    "recall": KnownScore(True, _COUNTED),
    "f1": KnownScore(True, _COUNTED, built_into=("labels",)),
    "dice": KnownScore(True, _COUNTED, built_into=("masks",)),
    "iou": KnownScore(True, _COUNTED, built_into=("masks",)),
    "pixel_accuracy": KnownScore(True, built_into=("masks",)),
    "mcc": KnownScore(True, _EXCLUSIVE),
    "kappa": KnownScore(True, _EXCLUSIVE),
    "auroc": KnownScore(True, ("classes", "labels"), built_into=("labels",)),
    "average_precision": KnownScore(True, ("classes", "labels"), built_into=("labels",)),
    "perplexity": KnownScore(False, built_into=("tokens",)),
    "mse": KnownScore(False, _NUMBERS),
    "rmse": KnownScore(False, _NUMBERS, built_into=_NUMBERS),
    "mae": KnownScore(False, _NUMBERS, built_into=_NUMBERS),
    "mape": KnownScore(False, _NUMBERS),
    "r2": KnownScore(True, _NUMBERS, built_into=_NUMBERS),
    "explained_variance": KnownScore(True, _NUMBERS),
    "pearson": KnownScore(True, _NUMBERS),
    "spearman": KnownScore(True, _NUMBERS),
}
# Built-in tasks also report these for each target or class, as in `rmse_price`.
_FOR_EACH = ("rmse", "iou")
# An evaluation's line in metrics.jsonl, or the result's `metrics`, uses these names for something else.
_RESERVED = ("loss", "epoch", "train_seconds", "samples")


@dataclass(frozen=True)
class ScoreName:
    """A score as `monitor` and `objective` name it: `f1`, or with its direction, as in `max:f1`."""

    name: str
    stated_direction: bool | None

    @classmethod
    def parse(cls, given: str) -> Self:
        prefix, colon, name = given.partition(":")
        return cls(name, prefix == "max") if colon and prefix in ("max", "min") else cls(given, None)

    @property
    def known(self) -> KnownScore | None:
        stem = self.name.partition("_")[0]
        return KNOWN_SCORES.get(stem if stem in _FOR_EACH else self.name)

    @property
    def higher_is_better(self) -> bool | None:
        """None if only the task or the metric can say."""
        if self.stated_direction is None and self.known:
            return self.known.higher_is_better
        return self.stated_direction


class ScoreSpec(Settings):
    metrics: tuple[str | Component, ...] = ()
    monitor: str | None = None
    patience: Count | None = None

    @property
    def named_metrics(self) -> list[str]:
        return [metric for metric in self.metrics if isinstance(metric, str)]

    @property
    def own_metrics(self) -> list[Component]:
        return [metric for metric in self.metrics if isinstance(metric, Component)]

    def check_score(self, key: str, given: str, kind: TargetKind | None, is_built_in: bool) -> None:
        """Refuse a score that no trial could report. A task of the user's may report any."""
        score = ScoreName.parse(given)
        own = [metric.name for metric in self.own_metrics]
        # A metric that returns a dict has a score for each key.
        if not is_built_in or any(f"{score.name}_".startswith(f"{name}_") for name in own):
            return
        if score.known is None:
            raise ValueError(f"{key}={given} names no score.{_hint(score.name, [*scores_for(kind), *own])}")
        if kind and not score.known.suits(kind):
            raise ValueError(unsuitable(f"{key}={given}", kind))

    def why_unsuitable(self, kind: TargetKind, *others: str) -> str | None:
        """For the built-in task of this kind. `others` are further scores that the trial needs."""
        own = [metric.name for metric in self.own_metrics]
        for score in map(ScoreName.parse, [*self.named_metrics, self.monitor or "loss", *others]):
            if score.name not in own and score.known and not score.known.suits(kind):
                return unsuitable(score.name, kind)
        return None

    @field_validator("metrics", mode="before")
    @classmethod
    def _read_metrics(cls, given: Any) -> Any:
        listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
        return [_read_metric(metric) for metric in listed]

    @model_validator(mode="after")
    def _check_metrics(self) -> Self:
        for name in self.named_metrics:
            if name not in KNOWN_SCORES:
                raise ValueError(f"metrics has no '{name}'.{_hint(name, KNOWN_SCORES)}")
        own = [metric.name for metric in self.own_metrics]
        for name in own:
            if not re.fullmatch(r"\w+", name, re.ASCII) or name in _RESERVED:
                raise ValueError(
                    f"A metric cannot be called '{name}'. Give it another name, of a-z, 0-9 and _."
                )
            if [*own, *self.named_metrics].count(name) > 1:
                raise ValueError(f"Two metrics are called '{name}'. Give each a name of its own.")
        return self


def scores_for(kind: TargetKind | None) -> list[str]:
    return [name for name, score in KNOWN_SCORES.items() if kind is None or score.suits(kind)]


def unsuitable(what: str, kind: TargetKind) -> str:
    return f"{what} is not a score for {kind}. Choose from {', '.join(scores_for(kind))}."


def _hint(name: str, options: Iterable[str]) -> str:
    return did_you_mean(name, options) or f" Choose from {', '.join(options)}."


def _read_metric(given: Any) -> Any:
    """A name, or a component. One that is only a `_target_` is named after that."""
    if isinstance(given, str) and "." not in given:
        return given.lower()
    entry = {"_target_": given} if isinstance(given, str) else given
    if isinstance(entry, Component):
        return entry
    if not (isinstance(entry, dict) and "_target_" in entry):
        raise ValueError("should list names, as in [f1,auroc], or entries that have a _target_")
    last = str(entry["_target_"]).rpartition(".")[2]
    named = {"name": re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", last).lower()} | entry
    return Component.model_validate(named)
