"""Loads the settings of a stored trial, which an earlier version may have written."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from runner.common.redaction import with_secrets
from runner.config.composer import Composer, explaining
from runner.config.locations import BUILT_IN
from runner.config.overrides import tidy
from runner.errors import RequestError
from runner.records.outputs import TrialFolder
from runner.spec import GROUPS, Spec


def read_changes(overrides: Sequence[str], allowed: Sequence[str]) -> dict[str, Any]:
    """Parse the overrides that are given for a stored sweep. Each must set an allowed key to one value."""
    with explaining():
        parsed = OverridesParser.create().parse_overrides(tidy(overrides))
    for override in parsed:
        if override.key_or_group not in allowed or override.is_sweep_override():
            raise RequestError(
                f"{override.key_or_group} cannot be changed in a stored sweep. Start a new one; "
                f"here, give one value for {' or '.join(allowed)}."
            )
    return {override.key_or_group: override.value() for override in parsed}


def stored_spec(trial: TrialFolder, changes: Mapping[str, Any]) -> Spec:
    try:
        config = with_secrets(trial.read_config())
    except FileNotFoundError:
        raise RequestError(f"{trial.config_file} is missing. Restore it, or move that folder away.") from None
    # Settings that did not exist when the trial was stored take their defaults.
    for key, default in _defaults().items():
        if isinstance(default, dict) and key not in GROUPS:
            config[key] = default | config.get(key, {})
        config.setdefault(key, default)
    return changed_spec(config, changes)


def changed_spec(config: dict[str, Any], changes: Mapping[str, Any]) -> Spec:
    for key, value in changes.items():
        group, _, name = key.rpartition(".")
        if key != "dataset.path" or config["dataset"].get("path"):
            (config[group] if group else config)[name] = value
    with explaining():
        return Spec.model_validate(config)


@cache
def _defaults() -> dict[str, Any]:
    return Composer([], root=BUILT_IN).spec([]).as_config()
