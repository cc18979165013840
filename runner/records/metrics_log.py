"""Writing metrics.jsonl, which the parent follows."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from runner.records.files import writing
from runner.records.result import Event


class MetricsLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._pending: list[str] = []
        self._last_heartbeat = time.monotonic()
        with suppress(FileNotFoundError):  # A process that was killed may have left half a line.
            os.truncate(path, path.read_bytes().rfind(b"\n") + 1)

    def add(self, kind: str, step: int, values: Mapping[str, float | None]) -> None:
        self._pending.append(
            Event(kind=kind, step=step, time=time.time(), values=dict(values)).model_dump_json()
        )

    def flush(self) -> None:
        with writing(self.path), self.path.open("a", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in self._pending)
        self._pending.clear()

    def heartbeat(self) -> None:
        """Show the supervisor that long work with nothing to report has not hung."""
        if time.monotonic() - self._last_heartbeat > 1:
            self._last_heartbeat = time.monotonic()
            self.path.touch()
