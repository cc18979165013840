"""Reading and downloading, held against scikit-learn and torchvision, with a server on loopback."""

import gzip
import hashlib
import io
import pickle
import struct
import tarfile
import threading
import time
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from sklearn.datasets import load_digits

from runner.data import builtin
from runner.data.sources.download import download_missing
from runner.data.sources.files import read_files
from runner.errors import RequestError, TrialWarning
from tests.support import command, small, spec_of, stored_results

RANDOM = np.random.default_rng(0)


def idx(array):
    return (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()
    )


MNIST = {
    f"{part}-{kind}-ubyte": idx(array)
    for part, count in (("train", 30), ("t10k", 10))
    for kind, array in (
        ("images-idx3", RANDOM.integers(0, 256, (count, 28, 28))),
        ("labels-idx1", np.arange(count) % 10),
    )
}


def cifar_files(name):
    label, classes = ("label", 10) if name == "cifar10" else ("fine_label", 100)
    *batches, meta = spec_of(f"dataset={name}").dataset.download.files
    files = {meta: pickle.dumps({f"{label}_names": [f"class {n}" for n in range(classes)]})}
    for batch in batches:
        data = RANDOM.integers(0, 256, (6, 3072), dtype=np.uint8)
        files[batch] = pickle.dumps({"data": data, f"{label}s": RANDOM.integers(0, classes, 6).tolist()})
    return files


def described(name, files, *mirrors):
    """The dataset's own description, with the checksums of these stand-in files."""
    download = spec_of(f"dataset={name}").dataset.download
    sums = {file: hashlib.md5(content).hexdigest() for file, content in files.items()}
    return download.model_copy(update={"files": sums, "mirrors": mirrors})


def put(folder, files, zipped=False):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / (name + ".gz" * zipped)).write_bytes(gzip.compress(content) if zipped else content)


def pack(path, members):
    with tarfile.open(path, "w:gz") as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))


@pytest.fixture
def mirror(tmp_path):
    """A folder, and the address that serves it."""
    served = tmp_path / "served"
    served.mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield served, f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_digits_are_scikit_learns():
    ours, theirs = builtin.digits(), load_digits()
    order = np.random.RandomState(0).permutation(1797)
    pixels = torch.cat([ours.train.pixels, ours.val.pixels])
    assert (pixels.shape, len(ours.val)) == ((1797, 3, 32, 32), 359)
    assert torch.cat([ours.train.labels, ours.val.labels]).tolist() == theirs.target[order].tolist()
    np.testing.assert_allclose(
        pixels.float().mean((1, 2, 3)) / 255, theirs.data[order].mean(1) / 16, atol=0.002
    )


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_checksums_and_addresses_are_torchvisions(name):
    ours, theirs = spec_of(f"dataset={name}").dataset.download, getattr(torchvision.datasets, name.upper())
    assert ours.files == dict(
        [*theirs.train_list, *theirs.test_list, (theirs.meta["filename"], theirs.meta["md5"])]
    )
    assert (ours.mirrors[0] + ours.archive, ours.folder) == (theirs.url, theirs.base_folder)


@pytest.mark.parametrize(("name", "theirs"), [("mnist", "MNIST"), ("fashion_mnist", "FashionMNIST")])
def test_a_download_lands_where_torchvision_reads_it(tmp_path, mirror, name, theirs):
    served, address = mirror
    put(served, MNIST, zipped=True)
    download, seen = described(name, MNIST, address + "gone/", address), []
    download_missing(download, tmp_path, lambda *progress: seen.append(progress))

    ours, reference = (
        builtin.idx(read_files(download, tmp_path)),
        getattr(torchvision.datasets, theirs)(tmp_path),
    )
    assert torch.equal(ours.train.pixels[:, 0], reference.data)
    assert torch.equal(ours.train.labels, reference.targets)
    assert {file for file, done, size in seen if done == size} == {f"{file}.gz" for file in MNIST}
    assert spec_of(f"dataset={name}").dataset.download.mirrors[0] == reference.mirrors[0]


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_reads_as_in_torchvision(tmp_path, mirror, monkeypatch, name):
    (served, address), files = mirror, cifar_files(name)
    download = described(name, files, address)
    members = {f"{download.folder}/{file}": content for file, content in files.items()}
    pack(served / download.archive, members | {"../stray": b"x"})
    download_missing(download, tmp_path / "data", lambda *_: None)
    assert not (tmp_path / "stray").exists()

    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    reference = getattr(torchvision.datasets, name.upper())(tmp_path / "data")
    for folder in (tmp_path / "data", served):  # unpacked, and still in its archive
        ours = getattr(builtin, name)(read_files(download, folder))
        assert np.array_equal(ours.train.pixels.permute(0, 2, 3, 1), reference.data)
        assert (ours.train.labels.tolist(), ours.classes) == (reference.targets, reference.classes)


@pytest.mark.parametrize("zipped", [False, True])
def test_files_in_place_are_used_and_nothing_is_written(tmp_path, mirror, zipped):
    put(tmp_path / "MNIST/raw", MNIST, zipped)
    before = sorted(tmp_path.rglob("*"))
    download = described("mnist", MNIST, mirror[1])
    download_missing(download, tmp_path, lambda *_: None)
    assert read_files(download, tmp_path) == MNIST
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "arrives", [None, b"<html>Log in to use this network</html>", gzip.compress(b"other", mtime=0)]
)
def test_a_failed_download_says_which_files_to_put_where(tmp_path, mirror, arrives, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    served, address = mirror
    if arrives:
        put(served, {f"{name}.gz": arrives for name in MNIST})
    with pytest.raises(RequestError) as error:
        download_missing(described("mnist", MNIST, address), tmp_path, lambda *_: None)
    for part in (str(tmp_path / "MNIST/raw"), *(f"{address}{name}.gz" for name in MNIST)):
        assert part in str(error.value)
    assert {file.name for file in (tmp_path / "MNIST/raw").iterdir()} <= {".download.lock"}


def test_a_folder_that_cannot_be_written_is_named(tmp_path, mirror):
    (tmp_path / "MNIST").write_text("a file in the way")
    with pytest.raises(RequestError, match=r"Cannot download into .*MNIST/raw"):
        download_missing(described("mnist", MNIST, mirror[1]), tmp_path, lambda *_: None)


@pytest.mark.parametrize("zipped", [False, True])
def test_a_cut_off_file_is_named(tmp_path, zipped):
    put(tmp_path / "MNIST/raw", MNIST, zipped)
    (file,) = tmp_path.glob("MNIST/raw/t10k-images*")
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(RequestError, match=f"{file.name} is damaged"):
        read_files(described("mnist", MNIST), tmp_path)


def test_other_contents_warn_if_plain_numbers_and_are_refused_if_pickles(tmp_path):
    put(tmp_path / "MNIST/raw", MNIST)
    with pytest.warns(TrialWarning, match="not the published file"):
        assert read_files(spec_of("dataset=mnist").dataset.download, tmp_path) == MNIST
    put(tmp_path / "cifar-10-batches-py", cifar_files("cifar10"))
    with pytest.raises(RequestError, match="checksum"):
        read_files(spec_of("dataset=cifar10").dataset.download, tmp_path)


@pytest.mark.slow
def test_the_command_downloads_and_trains_alexnet_on_mnist(tmp_path, mirror):
    served, address = mirror
    put(served, MNIST, zipped=True)
    sums = [f"dataset.download.files.{name}='{md5}'" for name, md5 in described("mnist", MNIST).files.items()]
    overrides = small(
        "model=alexnet", "dataset=mnist", "dataset.limit=4", "optimizer=sgd", "optimizer.momentum=0"
    )
    data = Path("données, (1)")
    done = command(tmp_path, *overrides, *sums, f"dataset.download.mirrors=['{address}']", f"data_dir={data}")
    assert done.returncode == 0, done.stderr + done.stdout
    assert "Downloaded train-images-idx3-ubyte.gz" in done.stdout
    assert (tmp_path / data / "MNIST/raw/train-images-idx3-ubyte").exists()
    assert "1x63x63" in done.stdout
    assert stored_results(tmp_path)[0]["applied"]["input_shape"] == [1, 63, 63]
