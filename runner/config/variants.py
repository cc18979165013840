"""Composing once for all the trials that differ only in numbers. Hydra takes a tenth of a second for each."""

import re
from collections.abc import Callable, Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

_NUMBER = re.compile(r"(?:\+\+?)?(?!hydra\.)([\w.]+)=-?[0-9][0-9.]*(?:[eE][-+]?[0-9]+)?")
_MAX_KEPT = 64


class Variants:
    def __init__(
        self, compose: Callable[[Sequence[str]], DictConfig], is_group: Callable[[str], bool]
    ) -> None:
        self._compose, self._is_group = compose, is_group
        # By the overrides without their numbers. None if the config refers to the overrides themselves.
        self._kept: dict[tuple[str, ...], DictConfig | None] = {}

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        """The config is only to be read, and only until the next call."""
        numbers = [word for word in overrides if self._sets_number(word, overrides)]
        outline = tuple(word.partition("=")[0] if word in numbers else word for word in overrides)
        if (config := self._kept.get(outline)) is None:
            config = self._compose(overrides)
            if outline not in self._kept and len(self._kept) < _MAX_KEPT:
                self._kept[outline] = None if _refers_to_hydra(config) else config
            return config
        parsed: list[Override] = OverridesParser.create().parse_overrides(numbers)
        for override in parsed:
            OmegaConf.update(config, override.key_or_group, override.value())
        OmegaConf.clear_cache(config)
        return config

    def _sets_number(self, word: str, overrides: Sequence[str]) -> bool:
        """The order of overrides matters where two reach the same value, so those are left to Hydra."""
        if not (found := _NUMBER.fullmatch(word)) or self._is_group(found[1]):
            return False
        keys = [other.lstrip("+~").partition("=")[0] for other in overrides]
        related = [
            key for key in keys if f"{found[1]}.".startswith(f"{key}.") or key.startswith(f"{found[1]}.")
        ]
        return sum(not self._is_group(key) for key in related) == 1


def _refers_to_hydra(config: DictConfig) -> bool:
    """As with `${hydra:job.override_dirname}`."""
    settings = OmegaConf.to_container(config)
    assert isinstance(settings, dict)
    return "hydra" in repr([value for key, value in settings.items() if key != "hydra"])
