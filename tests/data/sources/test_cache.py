"""The decoded cache: shared, renewed, bounded, and whole whatever happens."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from runner.data import building
from runner.data.sources import cache
from runner.errors import RequestError
from tests.support import ROOT
from tests.support.pictures import contents, make_folder, noise, read, save, settings

DECODE = """
import os, sys
from pathlib import Path
from runner.data.sources.cache import Cache
from runner.data.sources.folder import read_folder

def progress(done, total):
    print("decoded", done)
    if sys.argv[2] == "die":
        os.kill(os.getpid(), 9)

root = Path(sys.argv[1])
data = read_folder(root, Cache(root.parent / "data", progress), None)
print("sum", data.samples.read(range(len(data.labels))).sum())
assert "torch" not in sys.modules
"""


@pytest.fixture
def root(tmp_path):
    return make_folder(tmp_path / "set", 20)


def entries(root):
    return sorted(file.name for file in (root.parent / "data/.decoded").iterdir() if file.name != "lock")


def decodes(root, *overrides):
    calls = []
    read("folder", root, *overrides, progress=lambda done, total: calls.append(done))
    return bool(calls)


def decoding(root, fate="live"):
    return subprocess.Popen(
        [sys.executable, "-c", DECODE, root, fate], cwd=ROOT, stdout=subprocess.PIPE, text=True
    )


def test_it_is_shared_until_a_file_changes(root):
    file = save(root / "cat/0.bmp", noise(1))
    assert decodes(root)
    assert not decodes(root, "dataset.limit=4", "dataset.split_seed=1", "seed=2")
    before = file.stat()
    save(file, noise(2))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` would leave it
    assert np.array_equal(read("folder", root).samples.read([0])[0], noise(2).transpose(2, 0, 1))
    file.rename(root / "dog/0.bmp")
    assert decodes(root)
    assert len(entries(root)) == 1


def test_it_stays_within_its_bounds_and_a_reader_outlives_its_entry(root, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 30_000)
    first = read("folder", root)
    expected = contents(first)
    for size in range(9, 14):
        read("folder", root, f"dataset.size={size}")
    assert len(entries(root)) == 2
    assert not decodes(root, "dataset.size=12")
    assert contents(first) == expected


@pytest.mark.parametrize("kept", [slice(0), slice(3000), slice(100, None)])
def test_a_damaged_entry_is_made_again(root, kept):
    expected = contents(read("folder", root))
    file = root.parent / "data/.decoded" / entries(root)[0]
    file.write_bytes(file.read_bytes()[kept])
    assert contents(read("folder", root)) == expected


def test_a_kill_leaves_nothing_behind_and_four_at_once_decode_once(root):
    with decoding(root, "die") as killed:
        assert killed.wait() == -signal.SIGKILL
    assert [name[0] for name in entries(root)] == ["."]
    processes = [decoding(root) for _ in range(4)]
    said = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * 4
    assert sum("decoded 40" in text for text in said) == 1
    assert {text.split()[-1] for text in said} == {str(read("folder", root).samples.read(range(40)).sum())}
    assert len(entries(root)) == 1


def test_nothing_needs_to_be_writable_but_outputs(root, monkeypatch):
    monkeypatch.chdir(root.parent)
    (root.parent / "data").write_text("A file stops the superuser too.")
    before = sorted(root.rglob("*"))
    assert decodes(root)
    assert not decodes(root)
    assert sorted(root.rglob("*")) == before
    assert len(list(root.parent.glob("outputs/.decoded/*.samples"))) == 1


def test_a_full_disk_shows_at_once(root, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(RequestError, match=r"needs 7\.68 kB .* 1\.00 kB is free"):
        read("folder", root)
    assert entries(root) == []


@pytest.mark.parametrize("how", ["workers=0", "workers=2", "engine=plain"])
def test_data_larger_than_memory_streams_to_the_same_weights(root, train, monkeypatch, device, how):
    same = (*settings("folder", root), "augment=crop_flip", "batch=8", "epochs=2", f"device={device}", how)
    held = train(*same)
    monkeypatch.setattr(building, "_MEMORY_SHARE", 0)
    monkeypatch.setattr(building.DiskSplit, "in_memory", None)
    streamed = train(*same)
    torch.testing.assert_close(streamed.weights, held.weights, rtol=0, atol=0)
    assert streamed.metrics.data_bytes == 0


@pytest.mark.mac
def test_workers_that_are_not_forked_can_read_it(root):
    samples = read("folder", root).samples
    shutil.rmtree(root.parent / "data")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        assert np.array_equal(worker.submit(samples.read, [3, 1]).result(), samples.read([3, 1]))
