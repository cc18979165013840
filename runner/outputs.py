"""The layout of outputs/, which is the record of every sweep."""

import os
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from runner.errors import RequestError
from runner.result import Event, Record, Result, Sweep, flatten, spell
from runner.text import did_you_mean

OUTPUTS = Path("outputs")

R = TypeVar("R", bound=Record)


def new_sweep_name() -> str:
    # The random part keeps apart sweeps that start in the same second.
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch file that becomes `path` only once it is whole."""
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_record(path: Path, record: Record) -> None:
    with replacing(path) as scratch:
        scratch.write_text(record.model_dump_json(indent=2) + "\n", encoding="utf-8")


def read_record(path: Path, kind: type[R]) -> R | None:
    """None if the file is not there yet."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError as error:
        raise RequestError(
            f"{path} is damaged, or was written by a later version of runner ({error.errors()[0]['msg']}). "
            "Restore it, upgrade runner, or move its folder away."
        ) from None


class TrialFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.yaml"
        self.metrics_file = path / "metrics.jsonl"
        self.log_file = path / "trial.log"
        self.checkpoint_file = path / "checkpoint.pt"
        self.confusion_file = path / "confusion.json"
        self.profile_dir = path / "profile"
        self.profile_file = self.profile_dir / "profile.json"
        self.result_file = path / "result.json"
        # The child's account of the trial, which its supervisor completes into result.json.
        self.draft_file = path / "draft.json"

    @property
    def number(self) -> int:
        return int(self.path.name)

    def write_config(self, config: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with replacing(self.config_file) as scratch:
            scratch.write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), encoding="utf-8")

    def read_config(self) -> dict[str, Any]:
        return dict(yaml.safe_load(self.config_file.read_text(encoding="utf-8")))

    def read_result(self) -> Result | None:
        return read_record(self.result_file, Result)

    def read_events(self, offset: int = 0) -> tuple[list[Event], int]:
        """The whole lines of metrics.jsonl from byte `offset` on, and the offset after them."""
        try:
            with self.metrics_file.open("rb") as file:
                file.seek(offset)
                added = file.read()
        except FileNotFoundError:
            return [], offset
        whole = added[: added.rfind(b"\n") + 1]
        return [Event.model_validate_json(line) for line in whole.splitlines()], offset + len(whole)


@dataclass(frozen=True)
class SweepFolder:
    path: Path

    @classmethod
    def create(cls, path: Path) -> "SweepFolder":
        try:
            path.mkdir(parents=True, exist_ok=True)
            if any(path.iterdir()):
                raise RequestError(f"{path} already holds files. Give a new or empty folder.")
        except OSError as error:
            raise RequestError(
                f"Cannot create {path.absolute()}: {error.strerror}. Run from a folder that you can write to."
            ) from None
        return cls(path.absolute())

    @classmethod
    def find(cls, name: str | None = None) -> "SweepFolder":
        """The sweep at this path or of this name; the latest one without a name."""
        if name is not None:
            for path in (Path(name), OUTPUTS / name):
                if (path / "sweep.json").is_file():
                    return cls(path.resolve())
        stored = list(OUTPUTS.glob("*/sweep.json"))
        if name is not None:
            hint = did_you_mean(name, (file.parent.name for file in stored))
            raise RequestError(f"There is no sweep '{name}'. Give a folder that holds a sweep.json.{hint}")
        if not stored:
            raise RequestError(f"There is no sweep in {OUTPUTS.absolute()} yet. Start one: python -m runner")
        return max((cls(file.parent.absolute()) for file in stored), key=cls._started)

    def _started(self) -> float:
        try:
            return self.read().started
        except RequestError:
            return 0  # One damaged sweep must not hide the others.

    def read(self) -> Sweep:
        sweep = read_record(self.path / "sweep.json", Sweep)
        if sweep is None:
            raise RequestError(f"{self.path} holds no sweep.json. Give the folder of a sweep.")
        return sweep

    def write(self, sweep: Sweep) -> None:
        write_record(self.path / "sweep.json", sweep)

    def trial(self, number: int) -> TrialFolder:
        return TrialFolder(self.path / str(number))

    def numbers(self) -> list[int]:
        return sorted(int(entry.name) for entry in os.scandir(self.path) if entry.name.isdecimal())

    def trials(self) -> list[TrialFolder]:
        return [self.trial(number) for number in self.numbers()]


def trial_name(config: dict[str, Any], keys: Sequence[str]) -> str:
    """The swept values, such as `batch=64`; the model's name where nothing is swept."""
    flat = flatten(config)
    return " ".join(f"{key}={spell(flat.get(key))}" for key in keys) or str(flat["model"])
