"""The settings that bound a trial's memory."""

from typing import Literal

from runner.spec.values import Settings


class OffloadSpec(Settings):
    blocks: tuple[str, ...] | None
    dir: str | None


class MemorySpec(Settings):
    activations: Literal["keep", "recompute", "disk", "both"]
    offload: OffloadSpec
    memory_limit: str | None
