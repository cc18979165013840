"""What `tune` was asked for: the settings that it may choose from, and those that stay as they are."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.types import RunMode

from runner.common.redaction import hide_secrets
from runner.common.text import format_command
from runner.config.composer import Composer, explaining
from runner.config.locations import BUILT_IN
from runner.config.overrides import tidy
from runner.config.plan import Plan
from runner.config.source import FolderSource, find_file
from runner.config.yaml_file import read_yaml
from runner.errors import RequestError
from runner.records.tuning import Setting, Space
from runner.spec import Count, Settings, Spec
from runner.spec.values import Positive

# Each key's values, in the order in which they are tried.
_CHOICES: dict[str, list[Any]] = {
    "batch": sorted(factor * 2**power for factor in (1, 3) for power in range(20)),
    "accumulation": [1, 4],
    "precision": ["fp32", "bf16", "fp16"],
    "activations": ["keep", "recompute", "host", "disk", "both"],
}
_MAX_EFFECTIVE_BATCH = 2**24


class Goal(Settings):
    """The keys that only `tune` takes."""

    effective_batch: Count | None = None
    time_budget: Positive = 180


class TuneRequest:
    def __init__(self, overrides: Sequence[str], config_name: str | None, config_dir: str | None) -> None:
        self.goal = _read_goal(overrides)
        self.plan = _plan(_without(overrides, *Goal.model_fields), config_name, config_dir)
        # Every probe has these settings, apart from the tuned keys.
        self.spec = self.plan.specs[0]
        self._set_keys = {*map(_key, self.plan.jobs[0]), *_keys_in_files(self.plan)}
        self.space = self._space()
        flags = {"--config-name": config_name, "--config-dir": config_dir}
        self._command_words = [
            *(word for flag, value in flags.items() if value for word in (flag, value)),
            *_without(
                overrides, *Goal.model_fields, *Setting._fields, "name", "hydra.sweep.dir", "hydra.run.dir"
            ),
        ]

    def spec_of(self, setting: Setting) -> Spec:
        """Composed anew, since other keys may be interpolated from the tuned ones."""
        fixed = _without(self.plan.trial_overrides()[0], *Setting._fields)
        return self.plan.composer.spec([*fixed, *setting.overrides])

    def command(self, setting: Setting) -> str:
        return hide_secrets(format_command([*self._command_words, *setting.overrides]))

    def _space(self) -> Space:
        given = {key: self._given(key) for key in Setting._fields}
        choices: dict[str, list[Any]] = _CHOICES | {"activations": list(self.spec.activation_modes)}
        batches, accumulations, precisions, activations = (given[key] or choices[key] for key in given)
        space = Space(batches, accumulations, precisions, activations)
        if (total := self.goal.effective_batch) is None:
            return space
        batches = [
            batch
            for batch in given["batch"] or _divisors(total)
            if total % batch == 0 and (not given["accumulation"] or total // batch in given["accumulation"])
        ]
        if not batches:
            sizes = (f"{key}={','.join(map(str, given[key]))}" for key in Setting._fields[:2] if given[key])
            raise RequestError(
                f"With {' and '.join(sizes)}, batch times accumulation cannot be effective_batch={total}. "
                "Leave batch and accumulation to tune, or give values that divide it."
            )
        accumulations = [total // batch for batch in reversed(batches)]
        return replace(space, batches=batches, accumulations=accumulations, effective_batch=total)

    def _given(self, key: str) -> list[Any]:
        """What the user set, on the command line or in a file; nothing if the key is free."""
        if key not in self._set_keys:
            return []
        values = {getattr(spec, key) for spec in self.plan.specs} - {"auto"}
        return sorted(values, key=_CHOICES[key].index if key in ("precision", "activations") else None)


def _read_goal(overrides: Sequence[str]) -> Goal:
    typed = {_key(override): override.partition("=")[2] for override in tidy(overrides)}
    with explaining():
        goal = Goal.model_validate(
            {key: typed[key] for key in Goal.model_fields if typed.get(key, "null") != "null"}
        )
    if (goal.effective_batch or 0) > _MAX_EFFECTIVE_BATCH:
        raise RequestError(f"effective_batch counts samples. Give at most {_MAX_EFFECTIVE_BATCH:,}.")
    return goal


def _plan(overrides: Sequence[str], config_name: str | None, config_dir: str | None) -> Plan:
    try:
        plan = Plan(Composer(overrides, config_name, config_dir))
    except RequestError as error:
        if str(error).startswith("There is no setting"):
            raise RequestError(f"{error}\ntune also takes {' and '.join(Goal.model_fields)}.") from None
        raise
    if plan.is_search or not plan.is_local or plan.specs[0].at_once != 1:
        raise RequestError(
            "tune picks its own trials and runs them here. "
            "Leave out the sweeper, launcher, parallel and streams."
        )
    if plan.specs[0].mode == "inference":
        raise RequestError(
            "tune is for training. To compare settings for inference, sweep them: batch=1,8,64."
        )
    if any(spec.folds for spec in plan.specs):
        raise RequestError("tune measures speed and memory, which need no folds. Add folds when you train.")
    if any(not spec.trains_torch_module for spec in plan.specs):
        raise RequestError("tune needs memory_limit, which Keras trials lack. Use framework=torch.")
    if others := [key for key in plan.keys if key not in Setting._fields]:
        raise RequestError(
            f"tune chooses among values of {', '.join(Setting._fields)} only. "
            f"Give one value for {' and '.join(others)}."
        )
    return plan


def _keys_in_files(plan: Plan) -> Iterator[str]:
    """The top-level keys of every file that went into the config, except the built-in defaults."""
    loader = plan.composer.hydra.config_loader
    folders = [Path(source.path) for source in loader.get_sources() if isinstance(source, FolderSource)]
    used = loader.compute_defaults_list(plan.composer.name, plan.trial_overrides()[0], RunMode.RUN)
    for entry in used.defaults:
        file = find_file(folders, str(entry.config_path))
        if file and not entry.package and file != BUILT_IN / "conf" / "config.yaml":
            yield from read_yaml(file).content


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def _without(overrides: Sequence[str], *keys: str) -> list[str]:
    kept, is_dropped = [], False
    for word in overrides:
        if "=" in word or word.startswith("~"):  # Any other word continues the last, as in `batch=32, 64`.
            is_dropped = _key(word) in keys
        if not is_dropped:
            kept.append(word)
    return kept


def _divisors(number: int) -> list[int]:
    low = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*low, *(number // divisor for divisor in low)})
