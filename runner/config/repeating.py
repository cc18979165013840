"""Finds the overrides that give a stored trial's settings again, with today's conf/."""

from collections.abc import Mapping, Sequence
from typing import Any

from omegaconf import OmegaConf

from runner.config.composer import Composer, explaining
from runner.config.overrides import as_word
from runner.errors import RequestError
from runner.records.result import flatten, spell
from runner.spec import GROUPS, Spec

# These shaped the sweep that the trial was part of, and not the trial.
OF_THE_SWEEP = ("repeats", "max_repeats", "margin", "objective", "parallel", "streams", "experiment")
_FOLD_KEYS = ("dataset.folds", "dataset.fold")
# An override can change a value that is interpolated from it, which then needs an override too.
_MAX_ROUNDS = 5


def overrides_for(spec: Spec, shown: Sequence[str], config_dir: str | None) -> list[str]:
    """The keys in `shown` are spelled out even where they have their default.

    The stored settings decide, and not the command that was typed. That may have been a search, or have
    relied on a recipe, an experiment or a default that has changed since.
    """
    wanted = _settings(spec)
    groups = {group: wanted[group] for group in GROUPS}
    defaults = Composer([], config_dir=config_dir).master.hydra.runtime.choices
    chosen = [
        f"{group}={name}" for group, name in groups.items() if name != defaults.get(group) or group in shown
    ]
    with explaining():
        config = Composer(chosen, config_dir=config_dir).master
        known = flatten(OmegaConf.to_container(config))  # type: ignore[arg-type]
    values = {key: wanted[key] for key in shown if key in wanted and key not in GROUPS}
    removed: list[str] = []
    for _ in range(_MAX_ROUNDS):
        given = [f"{'' if key in known else '++'}{key}={_word(value)}" for key, value in values.items()]
        composer = Composer([*chosen, *removed, *given], config_dir=config_dir)
        try:
            now = _settings(composer.spec(composer.overrides))
        except RequestError:
            # The choices need some of their arguments. Those that are filled in later are tried last.
            needed = _differing({key: wanted[key] for key in known if key in wanted}, known | values)
            if not needed:
                raise
            values |= {key: value for key, value in needed.items() if _is_plain(known[key])} or needed
            continue
        extra = [f"~{key}" for key in now if key not in wanted and key in known]
        if not (differing := _differing(wanted, now)) and not extra:
            return [*chosen, *removed, *given]
        values, removed = values | differing, removed + extra
    raise RequestError("Today's conf/ cannot give its settings. They are in the trial's config.yaml.")


def _settings(spec: Spec) -> dict[str, Any]:
    left_out = OF_THE_SWEEP + (_FOLD_KEYS if spec.folds else ())
    names_of_hooks = [f"hooks.{name}" for name in spec.hooks]
    flat = flatten(spec.as_config())
    return {key: value for key, value in flat.items() if key not in (*left_out, *names_of_hooks)}


def _differing(wanted: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in wanted.items() if key not in now or now[key] != value}


def _is_plain(default: Any) -> bool:
    return default is not None and "${" not in str(default)


def _word(value: Any) -> str:
    """A value in Hydra's grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(_word, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_word(item)}' for key, item in value.items())}}}"
    return as_word(value) if isinstance(value, str) else spell(value)
