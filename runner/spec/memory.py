"""The settings that bound a trial's memory."""

import re
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from pydantic import ByteSize, TypeAdapter, ValidationError, field_validator

from runner.spec.values import Settings, absolute

MIN_LIMIT_BYTES = 10**6


def parse_size(text: str) -> int:
    """The bytes in `8GB`, `512MiB`, `2Gi` or `1.5 gb`. A GB is 1000 MB, and a GiB is 1024 MiB."""
    # ByteSize supplies the units. Given the whole text, it would read `1,5GB` as one byte and `4.1GB` one
    # byte short (tests/config/test_sizes.py).
    if size := re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)\s*([a-z]i?b?)", text.strip().lower()):
        with suppress(ValidationError):
            unit = TypeAdapter(ByteSize).validate_python(f"1{size[2].removesuffix('b')}b")
            return int(Decimal(size[1]) * unit)
    raise ValueError("should be a size with a unit, such as 8GB or 512MiB, or null")


def no_host_memory(device: str) -> str:
    return (
        f"activations=host would free nothing with device={device}, whose memory is the host's. "
        "Use activations=recompute or activations=disk."
    )


class OffloadSpec(Settings):
    blocks: tuple[str, ...] | None
    dir: str | None
    optimizer_state: bool | None
    release_memory: bool | None

    @property
    def folder(self) -> Path:
        # The default is not the temporary folder, because many systems keep that in RAM.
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
    activations: Literal["keep", "recompute", "host", "disk", "both"]
    offload: OffloadSpec
    # Kept as it was typed, so that tables and messages show it that way.
    memory_limit: str | None

    @property
    def memory_limit_bytes(self) -> int | None:
        return None if self.memory_limit is None else parse_size(self.memory_limit)

    @property
    def releases_memory(self) -> bool:
        """Whether the CPU's allocator should return each freed tensor to the system at once."""
        asked = self.offload.release_memory
        return self.activations != "keep" if asked is None else asked

    @field_validator("activations", mode="before")
    @classmethod
    def _lower_case(cls, value: Any) -> str:
        return str(value).lower()

    @field_validator("memory_limit", mode="before")
    @classmethod
    def _check_size(cls, limit: Any) -> str | None:
        if limit is not None and parse_size(str(limit)) < MIN_LIMIT_BYTES:
            raise ValueError("should be at least 1MB, or null for no limit")
        return None if limit is None else str(limit)
