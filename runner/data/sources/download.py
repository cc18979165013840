"""Downloading the files that a dataset lacks."""

import gzip
import http.client
import tempfile
import urllib.request
from collections.abc import Callable
from pathlib import Path

from runner.data.sources.files import DAMAGED, archive_members, md5, missing_files
from runner.errors import RequestError
from runner.records.outputs import replacing
from runner.spec import Download

# Called with a file's name, the bytes that have arrived, and its size if the server gives one.
Progress = Callable[[str, int, int | None], None]

_TIMEOUT_SECONDS = 30
_CHUNK_BYTES = 1 << 16


def download_missing(download: Download, data_dir: Path, progress: Progress) -> None:
    missing = missing_files(download, data_dir)
    if not missing:
        return
    folder = data_dir / download.folder
    sources = (
        [download.archive] if download.archive else [name + ".gz" * download.gzipped for name in missing]
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=folder, prefix=".download-")
    except OSError as error:
        problem = f"Cannot download into {folder}: {error.strerror}."
        raise RequestError(_by_hand(problem, download, data_dir, sources)) from None
    with scratch:
        for done, source in enumerate(sources):
            for mirror in download.mirrors:
                try:
                    arrived = Path(scratch.name) / source
                    _fetch(f"{mirror.rstrip('/')}/{source}", arrived, progress)
                    _unpack(arrived, download, folder)
                    break
                except (*DAMAGED, http.client.HTTPException, ValueError) as error:
                    problem = f"Could not download {source}: {getattr(error, 'reason', error)}."
            else:
                raise RequestError(_by_hand(problem, download, data_dir, sources[done:]))


def _fetch(url: str, target: Path, progress: Progress) -> None:
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, target.open("wb") as file:
        size = int(response.headers.get("Content-Length") or 0) or None
        while chunk := response.read(_CHUNK_BYTES):
            file.write(chunk)
            progress(target.name, file.tell(), size)


def _unpack(arrived: Path, download: Download, folder: Path) -> None:
    if download.archive:
        contents = dict(archive_members(arrived, download))
        if len(contents) < len(download.files):
            raise ValueError("the archive lacks some of the files")
    elif download.gzipped:
        contents = {arrived.stem: gzip.decompress(arrived.read_bytes())}
    else:
        contents = {arrived.name: arrived.read_bytes()}
    if any(md5(content) != download.files[name] for name, content in contents.items()):
        raise ValueError("its checksum is not the published one")
    for name, content in contents.items():
        with replacing(folder / name) as scratch:
            scratch.write_bytes(content)


def _by_hand(problem: str, download: Download, data_dir: Path, sources: list[str]) -> str:
    folder = data_dir if download.archive else data_dir / download.folder
    addresses = "".join(f"\n  {download.mirrors[0].rstrip('/')}/{source}" for source in sources)
    return (
        f"{problem}\nPut these files, zipped or not, in {folder}:{addresses}\n"
        "Or point data_dir at another folder. dataset=digits needs no download."
    )
