"""A factory makes the same split in every call, and samples that two parts share are counted."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, Subset, TensorDataset, random_split
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from runner.data.images import ImageData, Split
from runner.data.sources.overlap import hash_rows
from runner.data.text import from_file
from runner.errors import TrialWarning
from tests.support.batches import epoch, load
from tests.support.custom import use
from tests.support.pictures import make_folder, noise, read, save

pytestmark = pytest.mark.filterwarnings(
    "error::runner.errors.TrialWarning", "ignore:There are only:runner.errors.TrialWarning"
)

WHOLE = TensorDataset(torch.arange(50.0)[:, None], torch.arange(50) % 2)
TORCH, NUMPY = torch.Generator().manual_seed(1), np.random.default_rng(1)
LEGACY, PYTHON = np.random.RandomState(1), random.Random(1)
UNSEEDED_ROWS = {}
SHUFFLES = {
    "torch": lambda: random_split(WHOLE, [50])[0].indices,
    "numpy": lambda: np.random.permutation(50),
    "python": lambda: random.sample(range(50), 50),
    "own_torch": lambda: torch.randperm(50, generator=TORCH),
    "own_numpy": lambda: NUMPY.permutation(50),
    "own_legacy": lambda: LEGACY.permutation(50),
    "own_python": lambda: PYTHON.sample(range(50), 50),
}


def factory(name, *arguments):
    return use("dataset", f"{__name__}.{name}", *arguments)


def by_train(train, shuffle):
    order = list(map(int, SHUFFLES[shuffle]()))
    return Subset(WHOLE, order[:40] if train else order[40:])


def by_split(split, shuffle):
    return by_train(split == "train", shuffle)


def members(*overrides):
    data = load(*overrides)
    return [sorted(epoch(loader)[0].flatten().tolist()) for loader in (data.train, data.val)]


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_a_random_split_is_the_same_in_each_call(shuffle):
    train, val = members(*factory("by_train", f"shuffle={shuffle}"))
    assert sorted(train + val) == list(range(50))


def test_the_split_follows_split_seed_and_not_seed():
    chosen = factory("by_split", "shuffle=torch")
    assert members(*chosen) == members(*chosen, "seed=1") != members(*chosen, "++dataset.split_seed=1")


def unseeded(train):
    order = np.random.default_rng().permutation(50).tolist()
    UNSEEDED_ROWS[train] = order[:30] if train else order[30:]
    return Subset(WHOLE, UNSEEDED_ROWS[train])


def test_a_generator_that_cannot_be_rewound_is_caught_by_the_count():
    with pytest.warns(TrialWarning, match="split them with a seeded generator") as caught:
        load(*factory("unseeded"))
    shared = len(set(UNSEEDED_ROWS[True]) & set(UNSEEDED_ROWS[False]))
    assert any(str(warning.message).startswith(f"{shared} of the 20 validation") for warning in caught)


class Jittered(Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return torch.randn(3), index % 2


def leaking(how, root=None):
    """Rows 33 to 39 are in both parts."""
    train, val = list(range(40)), list(range(33, 50))
    if how == "images":
        pixels, labels = torch.from_numpy(noise(0, (50, 3, 8, 8))), WHOLE.tensors[1]
        return ImageData(Split(pixels[train], labels[train]), Split(pixels[val], labels[val]), ["a", "b"])
    if how == "files":
        flipped, plain = ImageFolder(root, v2.RandomHorizontalFlip(1)), ImageFolder(root)
        return Subset(flipped, train), Subset(plain, val)
    jittered = Jittered()
    part = {
        "tensors": lambda rows: TensorDataset(*WHOLE[rows]),
        "lists": lambda rows: [WHOLE[row] for row in rows],
        "augmented": lambda rows: Subset(jittered, rows),
    }[how]
    return part(train), part(val)


@pytest.mark.parametrize("how", ["tensors", "lists", "augmented", "files", "images"])
def test_samples_that_a_factory_puts_in_both_parts_are_counted(tmp_path, how):
    root = make_folder(tmp_path / "set", 25) if how == "files" else None
    with pytest.warns(TrialWarning) as caught:
        load(*factory("leaking", f"how={how}", f"root={root}"))
    expected = "7 of the 17 validation samples are also in the training set"
    assert any(str(warning.message).startswith(expected) for warning in caught)


def test_the_count_is_in_the_result(train):
    result = train(*factory("leaking", "how=tensors")).result
    assert any(warning.startswith("7 of the 17 validation samples") for warning in result.warnings)


def test_one_picture_under_two_names_and_formats_is_found(tmp_path):
    for name, seed in {"train/a/1.png": 1, "train/b/2.png": 2, "val/a/x.bmp": 1, "val/b/y.png": 3}.items():
        save(tmp_path / "set" / name, noise(seed))
    with pytest.warns(TrialWarning, match="^1 of the 2 validation samples are also in the training set"):
        read("folder", tmp_path / "set")


def test_each_pair_of_parts_is_compared(tmp_path):
    rows = {"train": np.arange(10), "val": np.arange(8, 14), "test": np.array([0, 11, 12, 13, 20])}
    named = {f"x_{part}": numbers[:, None] / 7 for part, numbers in rows.items()}
    np.savez(tmp_path / "set.npz", **named, **{f"y_{part}": numbers % 2 for part, numbers in rows.items()})
    with pytest.warns(TrialWarning) as caught:
        read("npz", tmp_path / "set.npz")
    assert [str(warning.message).partition(",")[0] for warning in caught] == [
        "2 of the 6 validation samples are also in the training set",
        "1 of the 5 test samples are also in the training set",
        "3 of the 5 test samples are also in the validation set",
    ]


def test_a_text_that_repeats_itself_is_found(tmp_path):
    text = np.random.default_rng(0).bytes(2000).hex()
    (tmp_path / "once.txt").write_text(text)
    (tmp_path / "twice.txt").write_text(text * 2)
    from_file(str(tmp_path / "once.txt"), 0.1)
    with pytest.warns(TrialWarning, match="4 of 4 passages"):
        from_file(str(tmp_path / "twice.txt"), 0.1)


def test_the_built_in_digits_share_nothing():
    data = load("dataset.limit=null", "dataset.val_limit=null")
    assert (data.train.sampler.samples, data.val.sampler.samples) == (1438, 359)


@pytest.mark.parametrize("width", [1, 6, 20_000])
def test_samples_that_differ_in_one_bit_hash_differently(width):
    samples = np.zeros((9, width), np.uint8)
    for bit in range(8):
        samples[bit, bit * (width - 1) // 7] = 1 << bit
    hashes = hash_rows(np.concatenate([samples, samples]))
    assert len(set(hashes)) == 9
    assert np.array_equal(hashes[:9], hashes[9:])
