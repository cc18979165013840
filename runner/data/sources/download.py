"""Downloading the files that a dataset lacks. pooch retries, checks checksums and stores the files."""

import ssl
import urllib.request
from collections.abc import Callable
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError

from filelock import FileLock

from runner.data.sources.files import READ_ERRORS, archive_members, missing_files, read_unzipped
from runner.errors import RequestError
from runner.spec import Download

# Called with a file's name, the bytes that have arrived, and its size if the server gives one.
Progress = Callable[[str, int, int | None], None]

_RETRIES = 3
_TIMEOUT_SECONDS = 30
_CHUNK_BYTES = 1 << 16


class _RetryableError(ValueError):
    """A transfer that broke off or arrived damaged. pooch retries on any ValueError."""


def download_missing(download: Download, data_dir: Path, progress: Progress) -> None:
    if not missing_files(download, data_dir):
        return None
    folder = data_dir / download.folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Two sweeps must not append to the same partial file.
        lock = FileLock(folder / ".download.lock").acquire()
    except OSError as error:
        raise _failure(f"Cannot download into {folder}: {error.strerror}.", download, data_dir) from None
    with lock:
        for mirror in download.mirrors:
            try:
                return _download_from(mirror, download, data_dir, progress)
            except (OSError, ValueError, HTTPException) as error:
                problem = f"Could not download from {mirror}: {_explain(error)}"
    raise _failure(problem, download, data_dir)


def _download_from(mirror: str, download: Download, data_dir: Path, progress: Progress) -> None:
    import pooch  # Imported here, because most sweeps download nothing.

    folder = data_dir / download.folder
    unpacked: dict[str, bytes] = {}

    # The published checksums are of the unpacked files, so those are what pooch is given to check.
    def fetch_unpacked(url: str, output: str, _: object) -> None:
        name = url.removeprefix(base_url)
        if name not in unpacked:
            source = _source(download, name)
            partial = folder / f".{source}.part"
            _fetch(base_url + source, partial, lambda done, size: progress(source, done, size))
            unpacked.update(_unpack(partial, download, name))
        Path(output).unlink()  # pooch creates it for its owner alone, but data folders are often shared.
        Path(output).write_bytes(unpacked.pop(name))

    pooch.get_logger().setLevel("WARNING")
    base_url = f"{mirror.rstrip('/')}/"
    registry = {name: f"md5:{checksum}" for name, checksum in download.files.items()}
    files = pooch.Pooch(folder, base_url, registry, retry_if_failed=_RETRIES)
    for name in missing_files(download, data_dir):
        files.fetch(name, downloader=fetch_unpacked)


def _fetch(url: str, partial: Path, progress: Callable[[int, int | None], None]) -> None:
    """Append the rest of the file to `partial`.

    pooch's own downloader cannot resume (test_download.py), and ignores the system's certificates.
    """
    import certifi

    # python.org's Python for macOS has no certificates, and a company's proxy is only in the system's.
    trusted = ssl.create_default_context()
    trusted.load_verify_locations(certifi.where())
    start = partial.stat().st_size if partial.exists() else 0
    request = urllib.request.Request(url, headers={"Range": f"bytes={start}-"} if start else {})
    try:
        response = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS, context=trusted)
    except HTTPError as error:
        error.close()
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # Nothing is left to fetch.
        if error.code >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise _RetryableError(error) from None
        raise
    except ConnectionResetError as error:
        raise _RetryableError(error) from None
    resumed = response.status == HTTPStatus.PARTIAL_CONTENT
    with response, partial.open("ab" if resumed else "wb") as file:
        length = response.headers.get("Content-Length")
        size = file.tell() + int(length) if length else None
        while True:
            try:
                chunk = response.read1(_CHUNK_BYTES)
            except (OSError, HTTPException):
                break
            if not chunk:
                size = size or file.tell()
                break
            file.write(chunk)
            progress(file.tell(), size)
        if file.tell() != size:
            raise _RetryableError("the connection broke off. Run the command again to resume")


def _unpack(partial: Path, download: Download, name: str) -> dict[str, bytes]:
    """The files in a finished download. It is deleted even if damaged, so that a retry starts afresh."""
    try:
        if not download.archive:
            return {name: read_unzipped(partial)}
        members = dict(archive_members(partial, download))
    except READ_ERRORS as error:
        raise _RetryableError(f"what arrived is damaged ({error})") from None
    finally:
        partial.unlink()
    if name not in members:
        raise _RetryableError(f"the archive lacks {name}")
    return members


def _source(download: Download, name: str) -> str:
    """The name on the mirror of what holds this file."""
    return download.archive or name + ".gz" * download.gzipped


def _explain(error: Exception) -> str:
    reason = getattr(error, "reason", error)
    if isinstance(reason, ssl.SSLCertVerificationError):
        return (
            f"its certificate is not trusted ({reason.verify_message}). "
            "Behind a proxy, set SSL_CERT_FILE to the proxy's certificate."
        )
    if "does not match the known hash" in str(reason):
        return "a file's checksum is not the published one."
    return f"{reason}."


def _failure(problem: str, download: Download, data_dir: Path) -> RequestError:
    folder = data_dir if download.archive else data_dir / download.folder
    sources = dict.fromkeys(_source(download, name) for name in missing_files(download, data_dir))
    addresses = "".join(f"\n  {download.mirrors[0].rstrip('/')}/{source}" for source in sources)
    return RequestError(
        f"{problem}\nPut these files, zipped or not, in {folder}:{addresses}\n"
        "Or set dataset.download.mirrors, or point data_dir at another folder. "
        "dataset=digits needs no download."
    )
