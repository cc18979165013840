"""Finding a model, against a Hub of our own on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from runner.errors import RequestError
from runner.models.hf import build
from runner.sweep.preflight import fetch_data
from tests.support import spec_of
from tests.support.hf_models import tiny
from tests.support.servers import HOST

COMMIT, TOKEN = "a" * 40, "hf_" + "s3cret" * 6


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = {file.name: file.read_bytes() for file in tiny().iterdir()}, self.path.partition("?")[0]
        status, headers, content = 200, {"X-Repo-Commit": COMMIT}, b""
        if "/own/gated" in path:
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        elif "/own/broken" in path:
            status, headers = 400, {"X-Error-Message": f"Bad {self.headers['Authorization']}"}
        elif "/own/tiny" not in path:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif "/resolve/" in path:
            content = files[path.rpartition("/")[2]]
            headers["ETag"] = hashlib.sha256(content).hexdigest()
        elif "/tree/" in path:
            listed = [
                {"type": "file", "path": name, "size": len(each), "oid": hashlib.sha256(each).hexdigest()}
                for name, each in files.items()
            ]
            content = json.dumps(listed).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            content = json.dumps({"id": "own/tiny", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer((HOST, 0), Hub)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://{HOST}:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    yield server
    server.shutdown()
    server.server_close()


def fetch(repo):
    spec = spec_of("model=hf", f"model.repo={repo}")
    fetch_data([spec], lambda *_: None)
    return spec.model.hf


def test_a_model_is_downloaded_once_and_then_serves_without_the_network(hub):
    assert fetch("own/tiny").commit() == COMMIT
    hub.shutdown()
    hub.server_close()
    fetch("own/tiny")
    assert build(repo="own/tiny").config.model_type == "llama"
    with pytest.raises(RequestError, match=r"Cannot download own/other.*Check the network"):
        fetch("own/other")


@pytest.mark.parametrize(
    ("repo", "message"),
    [
        ("own/gated", "is gated. Accept its terms"),
        ("own/tinny", "the Hub has no such model. Correct model.repo"),
        ("own/broken", "Cannot download own/broken"),
        ("./absent", "There is no folder"),
    ],
)
def test_a_model_that_cannot_be_had_stops_the_sweep_without_showing_the_token(hub, capfd, repo, message):
    with pytest.raises(RequestError, match=message) as caught:
        fetch(repo)
    assert TOKEN not in str(caught.value) + "".join(capfd.readouterr())


def test_a_repositorys_code_runs_only_if_the_user_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, witness = shutil.copytree(tiny(), tmp_path / "own_code"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import pathlib\nimport transformers\npathlib.Path({str(witness)!r}).touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(RequestError, match=r"add model\.trust_remote_code=true"):
        build(repo=str(folder))
    assert not witness.exists()
    assert type(build(repo=str(folder), trust_remote_code=True)).__name__ == "Model"
    assert witness.exists()


def test_a_model_of_the_wrong_kind_is_named():
    with pytest.raises(RequestError, match="is not a causal language model"):
        build(repo=str(tiny("bert")))
    with pytest.raises(RequestError, match="cannot classify images"):
        build(repo=str(tiny()), image_size=16, num_classes=2)
