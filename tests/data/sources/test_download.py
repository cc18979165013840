"""Downloads from a server on loopback that drops connections, fails, or speaks HTTPS."""

import gzip
import hashlib
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import certifi
import numpy as np
import pooch
import pytest

from runner.data.sources.download import download_missing
from runner.errors import RequestError
from runner.spec import Download

CONTENT = np.random.default_rng(0).bytes(10_000)
ZIPPED = gzip.compress(CONTENT, mtime=0)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
        server.starts.append(start)
        if server.failures:
            self.send_error(server.failures.pop())
            return
        start = start if server.resumes else 0
        if start >= len(ZIPPED):
            self.send_error(416)
            return
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(ZIPPED) - start))
        self.end_headers()
        self.wfile.write(ZIPPED[start:][: server.bytes_before_drop])


@contextmanager
def serving(bytes_before_drop=None, resumes=True, failures=(), tls=None):
    """The server's `starts` lists the byte from which each request asked."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(bytes_before_drop=bytes_before_drop, resumes=resumes, failures=list(failures))
        server.starts, server.url = [], f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def download(folder, *servers):
    files = {"file": hashlib.md5(CONTENT).hexdigest()}
    mirrors = [server.url for server in servers]
    download_missing(Download(mirrors=mirrors, folder="set", files=files), folder, lambda *_: None)
    assert not list(folder.glob("set/*.part"))
    return (folder / "set/file").read_bytes()


def leave_partial(folder, content):
    (folder / "set").mkdir()
    (folder / "set/.file.gz.part").write_bytes(content)


@pytest.fixture(autouse=True)
def _retry_at_once(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


def test_a_dropped_connection_is_resumed(tmp_path):
    with serving(bytes_before_drop=4000) as server:
        assert download(tmp_path, server) == CONTENT
    assert server.starts == [0, 4000, 8000]


def test_poochs_own_downloader_starts_again_instead(tmp_path):
    with serving(bytes_before_drop=4000) as server, pytest.raises(OSError, match="IncompleteRead"):
        pooch.Pooch(tmp_path, server.url, {"file.gz": None}, retry_if_failed=2).fetch("file.gz")
    assert server.starts == [0, 0, 0]


def test_the_next_command_resumes_what_this_one_gave_up(tmp_path):
    with serving(bytes_before_drop=2000) as server:
        with pytest.raises(RequestError, match="Run the command again to resume"):
            download(tmp_path, server)
        assert download(tmp_path, server) == CONTENT
    assert server.starts == [0, 2000, 4000, 6000, 8000, 10_000]


@pytest.mark.parametrize(
    ("partial", "resumes", "starts"),
    [(ZIPPED[:500], False, [500]), (ZIPPED, True, [len(ZIPPED)]), (bytes(500), True, [500, 0])],
    ids=["the server cannot resume", "it was complete", "it was damaged"],
)
def test_whatever_an_earlier_command_left(tmp_path, partial, resumes, starts):
    leave_partial(tmp_path, partial)
    with serving(resumes=resumes) as server:
        assert download(tmp_path, server) == CONTENT
    assert server.starts == starts


def test_a_busy_mirror_is_tried_again_and_one_without_the_file_is_not(tmp_path):
    with serving(failures=[404] * 9) as lacking, serving(failures=[503, 502]) as busy:
        assert download(tmp_path, lacking, busy) == CONTENT
    assert (len(lacking.starts), len(busy.starts)) == (1, 3)


@pytest.fixture
def https(tmp_path, monkeypatch):
    """A server and its certificate, for a Python that trusts nobody, as python.org's does on a new Mac."""
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -nodes -newkey rsa:2048 -subj /CN=loopback -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        ["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    (tmp_path / "empty.pem").touch()
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "empty.pem"))
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path / "none"))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with serving(tls=tls) as server:
        yield server, str(certificate)


def test_a_python_without_certificates_uses_certifis(tmp_path, https, monkeypatch):
    server, certificate = https
    monkeypatch.setattr(certifi, "where", lambda: certificate)
    assert download(tmp_path, server) == CONTENT


def test_an_unknown_certificate_is_refused_with_a_cure_that_works(tmp_path, https, monkeypatch):
    server, certificate = https
    with pytest.raises(RequestError, match=r"certificate is not trusted.*set SSL_CERT_FILE"):
        download(tmp_path, server)
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    assert download(tmp_path, server) == CONTENT
