"""Reading a published dataset's files in place, whether plain, gzipped or still in their archive."""

import gzip
import hashlib
import math
import struct
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from runner.errors import RequestError, warn
from runner.spec import Download

READ_ERRORS = (EOFError, OSError, tarfile.TarError, zlib.error)


def md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def missing_files(download: Download, data_dir: Path) -> list[str]:
    if download.archive and (data_dir / download.archive).is_file():
        return []
    return [name for name in download.files if _locate(download, data_dir, name) is None]


def read_files(download: Download, data_dir: Path) -> dict[str, bytes]:
    """The contents of every file by name, checked against the published checksums."""
    located = {name: _locate(download, data_dir, name) for name in download.files}
    contents = {}
    for name, path in located.items():
        if path is not None:
            contents[name] = _checked(_read(path), download.files[name], path)
    archive = data_dir / (download.archive or "")
    if len(contents) < len(located) and archive.is_file():
        try:
            for name, content in archive_members(archive, download):
                contents[name] = _checked(content, download.files[name], archive)
        except READ_ERRORS as error:
            raise _damaged(archive, str(error)) from None
    if absent := [name for name in download.files if name not in contents]:
        raise RequestError(f"Missing from {data_dir / download.folder}: {', '.join(absent)}. Put them there.")
    return contents


def archive_members(archive: Path, download: Download) -> Iterator[tuple[str, bytes]]:
    """Yields only the files that the dataset names, so an archive cannot choose where anything goes."""
    wanted = {f"{download.folder}/{name}": name for name in download.files}
    with tarfile.open(archive, "r|*") as tar:
        for member in tar:
            if member.isfile() and member.name in wanted and (file := tar.extractfile(member)):
                yield wanted[member.name], file.read()


def idx_shape(content: bytes) -> tuple[int, ...] | None:
    """The shape in a complete IDX file of bytes (MNIST's format), or None for anything else."""
    if len(content) < 4 or content[:3] != b"\0\0\x08" or len(content) < (header := 4 + 4 * content[3]):
        return None
    shape = struct.unpack(f">{content[3]}I", content[4:header])
    return shape if len(content) == header + math.prod(shape) else None


def read_unzipped(path: Path) -> bytes:
    content = path.read_bytes()
    # The name cannot be trusted: some browsers unzip a download and keep its `.gz`.
    return gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content


def _locate(download: Download, data_dir: Path, name: str) -> Path | None:
    folder = data_dir / download.folder
    return next((path for path in (folder / name, folder / f"{name}.gz") if path.is_file()), None)


def _read(path: Path) -> bytes:
    try:
        return read_unzipped(path)
    except PermissionError:
        raise RequestError(f"No permission to read {path}. Make it readable, or set data_dir.") from None
    except READ_ERRORS as error:
        raise _damaged(path, str(error)) from None


def _checked(content: bytes, checksum: str, path: Path) -> bytes:
    if md5(content) != checksum:
        # An IDX file is safe to read unverified. Anything else may be a pickle, which could run code.
        if idx_shape(content) is None:
            raise _damaged(path, "its checksum is not the published one")
        warn(f"{path} is not the published file, so results may not compare.")
    return content


def _damaged(path: Path, why: str) -> RequestError:
    return RequestError(f"{path} is damaged: {why}. Delete it to have it downloaded again, or replace it.")
