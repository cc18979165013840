"""The parent's part of the record of what ran: the user's YAML, the code's checksums, and git's diff."""

import hashlib
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from runner.common import own_code
from runner.common.redaction import hide_secrets
from runner.common.text import format_bytes, some_of
from runner.records.files import writing
from runner.records.outputs import SweepFolder, TrialFolder
from runner.records.result import Provenance, Result

_GIT_DIFF = ("git", "diff", "--no-ext-diff", "--no-textconv", "--no-color", "--full-index", "HEAD")
_SOURCES = (":/*.py", ":/*.yaml", ":/*.yml")
_GIT_SECONDS = 5


def code_variables(trial: TrialFolder) -> dict[str, str]:
    """Tell a trial's process where to copy the user's modules, and where to take them from."""
    stored = SweepFolder(trial.path.parent).code_dir
    return {
        own_code.COPY_TO: str(trial.code_dir.absolute()),
        own_code.IMPORT_FROM: str(stored.absolute()) if stored.is_dir() else "",
    }


def add_code(result: Result, trial: TrialFolder, before: Mapping[str, str]) -> None:
    """`before` are the checksums from any earlier attempt at the trial."""
    code = own_code.checksums(trial.code_dir)
    result.provenance = (result.provenance or Provenance()).model_copy(update={"code": code})
    if left_out := [name for name in code if not (trial.code_dir / name).exists()]:
        result.warnings.append(
            f"Its code is over {format_bytes(own_code.MAX_BYTES)}, so {some_of(left_out)} is not stored."
        )
    if result.resumed_at_steps and (changed := [name for name in before if code.get(name) != before[name]]):
        result.warnings.append(f"{some_of(changed)} changed before it was resumed. The later code is stored.")


def store_yaml(files: Mapping[str, Path], folder: SweepFolder) -> None:
    """`files` are by their paths inside conf/."""
    for name, file in files.items():
        copy = folder.conf_dir / name
        if copy.resolve().is_relative_to(folder.conf_dir) and not copy.exists():
            with writing(copy):
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(_without_secrets(file.read_bytes()))


def uncommitted_changes() -> list[bytes]:
    """A patch for each source file that differs from the commit. Empty outside a repository."""
    with suppress(OSError, subprocess.SubprocessError):
        diff = subprocess.run(
            [*_GIT_DIFF, "--", *_SOURCES], capture_output=True, timeout=_GIT_SECONDS, check=True
        )
        return re.split(rb"(?m)^(?=diff --git )", diff.stdout)[1:]
    return []


def store_diff(patches: list[bytes], folder: SweepFolder) -> None:
    """Keep the patches that end in a file which the sweep has stored, so that no other file gets in."""
    if not patches or folder.diff_file.exists():
        return
    files = [*folder.path.glob("*/code/**/*.py"), *folder.conf_dir.rglob("*.y*ml")]
    blobs = [b"blob %d\0%b" % (len(content), content) for content in {file.read_bytes() for file in files}]
    # git names a file's content by one of these two checksums.
    stored = {hashlib.new(kind, blob).hexdigest().encode() for blob in blobs for kind in ("sha1", "sha256")}
    used = [patch for patch in patches if stored.intersection(re.findall(rb"(?m)^index \w+\.\.(\w+)", patch))]
    if used:
        with writing(folder.diff_file):
            folder.diff_file.write_bytes(_without_secrets(b"".join(used)))


def _without_secrets(content: bytes) -> bytes:
    return hide_secrets(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")
