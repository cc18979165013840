"""Where the code, the data or the packages of the compared trials differ. It only reads the stored code."""

import difflib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib.util import decode_source

from runner.analysis.comparison import Comparison
from runner.analysis.stored import Trial
from runner.common.redaction import hide_secrets
from runner.common.text import some_of
from runner.records.result import Provenance, Result

# For each value of something, the trials that had it, each with its label.
_Versions = dict[str, list[tuple[str, Trial]]]


def differences(comparison: Comparison) -> Iterator[str]:
    for name, versions in _differing(comparison, _code).items():
        yield f"The code differs: {name} of {_against(versions)}."
    data = _differing(comparison, _data).values()
    for sides in dict.fromkeys(_against(versions) for versions in data):
        yield f"The data differs, though its settings do not: {sides}."
    if packages := _differing(comparison, _packages):
        found = [
            f"{name}: {' against '.join(f'{v} ({_where(each)})' for v, each in versions.items())}"
            for name, versions in packages.items()
        ]
        yield f"Packages differ. {'; '.join(found)}."
    records = [trial.result.provenance for trial in comparison.trials if trial.result.status == "ok"]
    if None in records and any(record and record.code for record in records):
        yield "Some trials were stored without their code, so it may differ."


def changes_since(original: Result, again: Result) -> Iterator[str]:
    """What `rerun` could not keep as it was."""
    if not (original.provenance and again.provenance):
        return
    before, now = original.provenance, again.provenance
    is_same_request = (original.config["dataset"], original.task) == (again.config["dataset"], again.task)
    if is_same_request and before.data and now.data and before.data != now.data:
        yield "the data has changed"
    for name, version in before.packages.items():
        if now.packages.get(name, version) != version:
            yield f"{name} has gone from {version} to {now.packages[name]}"


def code_diffs(comparison: Comparison) -> Iterator[list[str]]:
    """The lines of a unified diff from each file's first version to each of its others."""
    for name, versions in _differing(comparison, _code).items():
        (first, before), *others = (
            (f"{name} ({_where(trials)})", _lines(trials[0][1], name)) for trials in versions.values()
        )
        for title, after in others:
            if before is not None and after is not None and before != after:
                yield list(difflib.unified_diff(before, after, first, title, lineterm=""))


def _code(trial: Trial, provenance: Provenance) -> Mapping[str, str]:
    return provenance.code


def _packages(trial: Trial, provenance: Provenance) -> Mapping[str, str]:
    """The environment's own versions are compared already."""
    return {
        name: v for name, v in provenance.packages.items() if name not in trial.result.environment.versions
    }


def _data(trial: Trial, provenance: Provenance) -> Mapping[str, str]:
    """Under the settings that choose the data. On another machine, it may lie in another folder."""
    settings = {key: value for key, value in trial.settings.items() if key.startswith("dataset.")}
    settings["dataset.path"] = os.path.basename(str(settings.get("dataset.path")))  # noqa: PTH119
    return {repr((sorted(settings.items()), trial.result.task)): provenance.data} if provenance.data else {}


def _differing(
    comparison: Comparison, describe: Callable[[Trial, Provenance], Mapping[str, str]]
) -> dict[str, _Versions]:
    found: dict[str, _Versions] = defaultdict(lambda: defaultdict(list))
    for row in comparison.rows:
        for trial in row.trials:
            if provenance := trial.result.provenance:
                for name, value in describe(trial, provenance).items():
                    found[name][value].append((f"{row.letter}{trial.number}", trial))
    return {name: versions for name, versions in found.items() if len(versions) > 1}


def _against(versions: _Versions) -> str:
    return " against ".join(_where(trials) for trials in versions.values())


def _where(trials: list[tuple[str, Trial]]) -> str:
    return some_of([f"#{label}" for label, _ in trials])


def _lines(trial: Trial, name: str) -> list[str] | None:
    """None if the file is not there. The sweep may be a stranger's, so nothing outside it is read."""
    with suppress(OSError, SyntaxError, ValueError):
        file = (trial.folder.code_dir / name).resolve()
        if file.is_relative_to(trial.folder.path.parent.resolve() / trial.folder.path.name / "code"):
            text = hide_secrets(decode_source(file.read_bytes()))
            # Control characters could rewrite what a terminal shows.
            return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text).splitlines()
    return None
