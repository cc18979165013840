"""Writing a file whole or not at all, and reading a record back."""

import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from runner.common.redaction import without_secrets
from runner.errors import RequestError, StorageError

_REFUSALS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM)

R = TypeVar("R", bound=BaseModel)


class DamagedError(RequestError):
    """A stored file is cut off or damaged."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write into a StorageError that names the file."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps it.
        if isinstance(cause, OSError) and cause.errno in _REFUSALS:
            raise StorageError(cause.errno, cause.strerror, str(path)) from None
        raise


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch file that becomes `path` only once it is whole."""
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with writing(path):
            yield scratch
            with scratch.open("rb") as written:
                os.fsync(written.fileno())
            scratch.replace(path)
    finally:
        with suppress(OSError):
            scratch.unlink()


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `path` only once it is whole."""
    with writing(path), tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as holder:
        (scratch := Path(holder, "new")).mkdir()
        yield scratch
        if path.exists():
            path.replace(Path(holder, "old"))
        scratch.replace(path)


def link_or_copy(source: Path, target: Path) -> None:
    """For files that are only ever replaced whole, so that they can share their bytes."""
    with replacing(target) as scratch:
        try:
            scratch.hardlink_to(source)
        except OSError:  # exFAT and many network drives have no links.
            shutil.copyfile(source, scratch)


def remove_scratch_files(folder: Path, of: str = "*") -> None:
    """Remove the scratch files that `replacing` leaves when its process is killed."""
    for file in folder.glob(f".{of}.{'[0-9a-f]' * 8}*"):
        file.unlink(missing_ok=True)


def write_record(path: Path, record: BaseModel) -> None:
    content = without_secrets(record.model_dump(mode="json"))
    with replacing(path) as scratch:
        scratch.write_bytes(to_json(content, indent=2, inf_nan_mode="null") + b"\n")


def read_record(path: Path, kind: type[R]) -> R | None:
    """None if the file is not there yet."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError as error:
        if any(problem["loc"] == ("format",) for problem in error.errors()):
            raise RequestError(f"{path} was written by a later version of runner. Upgrade it.") from None
        raise DamagedError(f"{path} is cut off or damaged. Restore it from a copy.") from None
