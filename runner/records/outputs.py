"""The layout of outputs/, which is the record of every sweep."""

import os
import re
import secrets
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from runner.common import own_code
from runner.common.redaction import without_secrets
from runner.common.text import did_you_mean
from runner.errors import RequestError
from runner.records.files import DamagedError, read_record, replacing, write_record
from runner.records.result import Event, Result, Sweep, flatten, spell

OUTPUTS = Path("outputs")
# Locked by the process that runs a sweep or a trial, and left behind if that is killed.
MARKER = ".running"
# A file's name may have 255 bytes, and a character up to four.
_MAX_FOLDER_CHARACTERS = 60


def new_sweep_name() -> str:
    # The random part keeps apart sweeps that start in the same second.
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}"


def named_folder(label: str) -> Path:
    """Where a sweep with this `name=` is stored. Whatever the text, that is a plain folder in outputs/."""
    name = re.sub(r"[^\w .,=+@()-]|^[ .-]", "_", label[:_MAX_FOLDER_CHARACTERS])
    # MLflow, `compare` and `predict` keep their own files under these names.
    is_reserved = re.match(r"(artifacts|comparisons|predictions)$|mlflow\.", name, re.IGNORECASE)
    return OUTPUTS / (f"_{name}" if is_reserved else name)


class TrialFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.yaml"
        self.metrics_file = path / "metrics.jsonl"
        self.log_file = path / "trial.log"
        self.checkpoint_file = path / "checkpoint.pt"
        self.task_file = path / "task.pt"
        self.best_file = path / "best.pt"
        self.best_task_file = path / "best_task.pt"
        self.preprocessing_file = path / "preprocessing.json"
        # Of a fine-tuned model: probes of its frozen weights, its config and tokenizer, and its adapter.
        self.base_file = path / "base.json"
        self.model_dir = path / "model"
        self.adapter_dir = path / "adapter"
        self.resume_file = path / "resume.pt"
        # The resume.pt after the last step, with the stash that it refers to, for `continue`.
        self.state_dir = path / "state"
        self.code_dir = path / "code"
        self.confusion_file = path / "confusion.json"
        self.diagnostics_file = path / "diagnostics.json"
        self.profile_dir = path / "profile"
        self.profile_file = self.profile_dir / "profile.json"
        self.trace_file = self.profile_dir / "trace.json"
        self.result_file = path / "result.json"
        # The trial's process writes its result here. The supervisor completes it as result.json.
        self.draft_file = path / "draft.json"
        self.marker = path / MARKER

    @property
    def number(self) -> int:
        return int(self.path.name)

    @property
    def has_started(self) -> bool:
        return self.metrics_file.exists()

    def write_config(self, config: dict[str, Any]) -> None:
        text = yaml.dump(
            without_secrets(config), Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True
        )
        with replacing(self.config_file) as scratch:
            self.path.mkdir(parents=True, exist_ok=True)
            scratch.write_text(text, encoding="utf-8")

    def read_config(self) -> dict[str, Any]:
        try:
            config = yaml.load(self.config_file.read_bytes(), yaml.CSafeLoader)
        except yaml.YAMLError:
            config = None
        if not isinstance(config, dict) or "model" not in config:
            raise DamagedError(f"{self.config_file} is cut off or damaged. Restore it from a copy.")
        return config

    def read_result(self) -> Result | None:
        return read_record(self.result_file, Result)

    def missing_code(self) -> list[str]:
        """The user's modules that ran, and are not in code/ as they were then."""
        result = self.read_result()
        ran = result.provenance.code if result and result.provenance else {}
        stored = own_code.checksums(self.code_dir)
        return [name for name in ran if stored.get(name) != ran[name] or not (self.code_dir / name).is_file()]

    def read_events(self, offset: int = 0, strict: bool = False) -> tuple[list[Event], int]:
        """The whole lines of metrics.jsonl from byte `offset` on, and the offset after them."""
        try:
            with self.metrics_file.open("rb") as file:
                file.seek(offset)
                added = file.read()
        except FileNotFoundError:
            return [], offset
        whole, events = added[: added.rfind(b"\n") + 1], []
        for line in whole.splitlines():
            with nullcontext() if strict else suppress(ValidationError):
                events.append(Event.model_validate_json(line))
        return events, offset + len(whole)

    def read_history(self) -> list[Event]:
        """The events without repeats: a resumed trial logs the steps after its checkpoint again."""
        history: list[Event] = []
        for event in self.read_events(strict=True)[0]:
            if event.kind == "start":
                history = [earlier for earlier in history if event.step and earlier.step <= event.step]
            history.append(event)
        return history


@dataclass(frozen=True)
class SweepFolder:
    path: Path

    @property
    def marker(self) -> Path:
        return self.path / MARKER

    @property
    def report_file(self) -> Path:
        return self.path / "report.html"

    @property
    def protocol_file(self) -> Path:
        return self.path / "protocol.json"

    @property
    def tuning_file(self) -> Path:
        return self.path / "tuning.json"

    @property
    def conf_dir(self) -> Path:
        return self.path / "conf"

    @property
    def code_dir(self) -> Path:
        """Only `rerun` and `continue` make it. The sweep's trials import the user's modules from there."""
        return self.path / "code"

    @property
    def diff_file(self) -> Path:
        return self.path / "uncommitted.diff"

    @property
    def argument(self) -> str:
        """How a command names this sweep."""
        return self.path.name if self.path.parent == OUTPUTS.resolve() else os.path.relpath(self.path)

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
        return cls(path.resolve())

    @classmethod
    def find(cls, name: str | None = None) -> "SweepFolder":
        """The sweep at this path or of this name; the latest one without a name."""
        if name is not None:
            for path in (Path(name), OUTPUTS / name, named_folder(name)):
                if os.path.isfile(path / "sweep.json"):  # noqa: PTH113 (pathlib raises on a long name)
                    return cls(path.resolve())
        stored = cls.stored()
        if name is not None:
            for folder in stored:  # Its folder may have been renamed, or chosen with `hydra.sweep.dir`.
                with suppress(RequestError, OSError):
                    if name in ((sweep := folder.read()).label, sweep.name):
                        return folder
            hint = did_you_mean(name, (folder.path.name for folder in stored))
            raise RequestError(f"There is no sweep '{name}'. Give a folder that holds a sweep.json.{hint}")
        if not stored:
            raise RequestError(f"There is no sweep in {OUTPUTS.absolute()} yet. Start one: python -m runner")
        return stored[-1]

    @classmethod
    def stored(cls) -> list["SweepFolder"]:
        """The sweeps in outputs/, oldest first."""
        return sorted((cls(file.parent.resolve()) for file in OUTPUTS.glob("*/sweep.json")), key=cls._started)

    def _started(self) -> float:
        try:
            return self.read().started
        except (RequestError, OSError):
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


def enter_project(folder: SweepFolder) -> None:
    """Change to the folder where the sweep was started, which holds its MLflow store and its code."""
    if folder.path.parent.name == OUTPUTS.name and folder.path.parent != OUTPUTS.resolve():
        os.chdir(folder.path.parent.parent)


def trial_name(config: dict[str, Any], keys: Sequence[str]) -> str:
    """The swept values, such as `batch=64`; the model's name where nothing is swept."""
    flat = flatten(config)
    return " ".join(f"{key}={spell(flat.get(key))}" for key in keys) or str(flat["model"])
