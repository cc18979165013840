"""The settings that bound a trial's memory."""

import re
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from pydantic import field_validator

from runner.spec.values import Settings, absolute

_SIZE = re.compile(r"(?P<number>[0-9]+\.?[0-9]*|\.[0-9]+)\s*(?:(?P<unit>[kmgt])(?P<binary>i)?b?|b)")
_LEAST_LIMIT_BYTES = 10**6


def parse_size(text: str) -> int:
    """Bytes in `8GB`, `512MiB` or `1.5 gb`. A GB is 1000 MB, and a GiB 1024 MiB."""
    size = _SIZE.fullmatch(text.strip().lower())
    if size is None:
        raise ValueError("should be a size with a unit, such as 8GB or 512MiB, or null")
    power = "kmgt".index(size["unit"]) + 1 if size["unit"] else 0
    return int(Decimal(size["number"]) * (1024 if size["binary"] else 1000) ** power)


class OffloadSpec(Settings):
    blocks: tuple[str, ...] | None
    dir: str | None
    optimizer_state: bool | None
    release_memory: bool | None

    @property
    def folder(self) -> Path:
        # Not the temporary folder, which on many systems is held in RAM.
        return absolute(self.dir or ".")

    @field_validator("blocks", mode="before")
    @classmethod
    def _one_or_more(cls, blocks: Any) -> Any:
        names = [blocks] if isinstance(blocks, str) or type(blocks) is int else blocks
        if names is None:
            return None
        if not (isinstance(names, list | tuple) and names and all(type(n) in (str, int) for n in names)):
            raise ValueError("should name modules, as in [layer1,layer2], or be null to find them")
        return names


class MemorySpec(Settings):
    activations: Literal["keep", "recompute", "disk", "both"]
    offload: OffloadSpec
    # As it was typed, which is how tables and messages show it.
    memory_limit: str | None

    @property
    def memory_limit_bytes(self) -> int | None:
        return None if self.memory_limit is None else parse_size(self.memory_limit)

    @property
    def releases_memory(self) -> bool:
        """Whether the CPU's allocator is to give each freed tensor back to the system."""
        asked = self.offload.release_memory
        return self.activations != "keep" if asked is None else asked

    @field_validator("activations", mode="before")
    @classmethod
    def _in_any_case(cls, value: Any) -> str:
        return str(value).lower()

    @field_validator("memory_limit", mode="before")
    @classmethod
    def _a_size(cls, limit: Any) -> str | None:
        if limit is not None and parse_size(str(limit)) < _LEAST_LIMIT_BYTES:
            raise ValueError("should be at least 1MB, or null for no limit")
        return None if limit is None else str(limit)
