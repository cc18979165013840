"""Reads and checks a recipe's protocol: its published figures, and its settings without any overrides."""

from difflib import get_close_matches
from typing import Any

from omegaconf import OmegaConf
from pydantic import BaseModel

from runner.common.text import did_you_mean
from runner.config.composer import Composer, explaining
from runner.config.plan import Plan
from runner.errors import RequestError
from runner.records.recipe import Protocol, Published, Reference
from runner.records.result import Metrics, flatten
from runner.spec.components import HF
from runner.spec.dataset_traits import JSONL, dataset_traits


class _Recipe(BaseModel):
    """Wraps the block, so that a validation error names the full key."""

    published: Published


def read_protocol(composer: Composer) -> Protocol | None:
    """None unless the primary config has a `published` block."""
    if any(override.lstrip("+~").startswith("published") for override in composer.overrides):
        raise RequestError(
            "Published figures and tolerances cannot be overridden. Copy the recipe to ./recipes/."
        )
    if "published" not in composer.master:
        return None
    with composer.locating([]), explaining():
        block = OmegaConf.to_container(OmegaConf.masked_copy(composer.master, "published"))
        published = _Recipe.model_validate(block).published
    # If the recipe has figures for another framework, running it in that one also follows the protocol.
    named = [reference.where.get("framework") for reference in published.references]
    frameworks = dict.fromkeys(name for name in named if isinstance(name, str))
    variants = [[], *([f"framework={framework}"] for framework in frameworks)]
    specs = [spec for variant in variants for spec in Plan(composer.as_published(*variant)).specs]
    trials = [flatten(spec.as_config()) for spec in specs]
    name = composer.name
    for metric in (*published.show, *(reference.metric for reference in published.references)):
        # Which scores a task gives is known only to the trial. One that it lacks is "not measured".
        if metric not in Metrics.model_fields and not _is_score(metric):
            raise RequestError(
                f"{name}: there is no metric '{metric}'.{did_you_mean(metric, Metrics.model_fields)}"
            )
    for reference in published.references:
        _check(name, reference, trials)
    return Protocol(name=name, published=published, trials=trials)


def _is_score(metric: str) -> bool:
    is_misspelt = get_close_matches(metric, Metrics.model_fields, cutoff=0.9)
    return metric.startswith(("val_", "test_")) and not is_misspelt


def _check(name: str, reference: Reference, trials: list[dict[str, Any]]) -> None:
    matching = [trial for trial in trials if reference.where.items() <= trial.items()]
    if not matching:
        is_nested = any(isinstance(value, list | dict) for value in reference.where.values())
        fix = (
            "Give `where` one value for each key, as in {dataset.size: 32}"
            if is_nested
            else "Correct that `where`"
        )
        raise RequestError(f"{name}: no trial of the recipe has {reference.where}. {fix}.")
    if reference.step and any(trial["log_every"] != 1 for trial in trials):
        raise RequestError(f"{name}: the loss of a single step needs `log_every: 1`. Add that.")
    for trial in matching if reference.has_tolerance else []:
        if missing := _missing_for(reference, trial):
            raise RequestError(f"{name}: {reference.metric} cannot be measured without {missing}.")


def _missing_for(reference: Reference, trial: dict[str, Any]) -> str | None:
    """What the trial lacks to measure this figure, as far as its settings show."""
    metric, holds_text = reference.metric, trial["dataset.task"] == "text"
    if "to_target" in metric and trial["target_accuracy"] is None:
        return "a target. Add `target_accuracy`"
    if (
        metric in ("val_perplexity", "tokens_per_second")
        and not holds_text
        and trial["model._target_"] not in HF
        and trial.get("task", "auto") == "auto"
    ):
        return "text. Use another metric"
    if reference.step and trial["steps"] and reference.step > trial["steps"]:
        return f"a step {reference.step}. Lower `step`, or raise `steps`"
    if metric.startswith("test_"):
        instead = metric.replace("test_", "val_")
        if holds_text and trial["dataset._target_"] != JSONL:
            return f"a test set. Use {instead}"
        # The user's own data may bring a test set.
        if dataset_traits(trial["dataset._target_"]).lacks_test_set and not trial["dataset.holdout"]:
            return f"a test set. Add `dataset.holdout`, or use {instead}"
    return None
