"""The user's torch Datasets."""

import multiprocessing
import random

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional as vision

from runner.errors import TrialWarning
from tests.support import custom
from tests.support.batches import epoch, load
from tests.support.custom import use
from tests.support.pictures import make_folder, noise

pytestmark = pytest.mark.filterwarnings("ignore:There are only")


@pytest.mark.parametrize("engine", ["fast", "plain"])
@pytest.mark.parametrize("form", custom.FORMS)
def test_every_form_of_image_gives_the_same_batches(device, form, engine):
    chosen = use("dataset", "Pictures", f"form={form}", "mean=[0.4]", "std=[0.2]")
    data = load(*chosen, "augment=crop_flip", f"engine={engine}", f"device={device}")
    samples = data.train._loader.dataset._split.rows
    expected, labels = [], []
    for index, top, left, flip, _ in data.train.sampler.rows(0).tolist():
        image = vision.crop(vision.pad(vision.to_image(noise(samples[index])), [4]), top, left, 8, 8)
        expected.append(vision.normalize((vision.hflip(image) if flip else image) / 255, [0.4], [0.2]))
        labels.append(samples[index] % 2)
    torch.testing.assert_close(epoch(data.train, 0, device), (torch.stack(expected), torch.tensor(labels)))


def test_floats_reach_the_model_as_they_are():
    assert torch.equal(epoch(load(*use("dataset", "points")).val)[0], custom.X)
    with pytest.warns(TrialWarning, match=r"\(8, 8, 3\) are read as images of shape \(3, 8, 8\)"):
        data = load(*use("dataset", "Pictures", "form=numpy_floats"))
    first = torch.from_numpy(noise(data.val._loader.dataset._split.rows[0]) / 255).float().permute(2, 0, 1)
    assert torch.equal(epoch(data.val)[0][0], first)


def test_mixed_pictures_with_names_for_labels():
    with pytest.warns(TrialWarning, match="one of 27x8 loses 70%"):
        data = load(*use("dataset", "Pictures", "form=mixed", "named=true"))
    inputs, labels = epoch(data.train)
    assert (data.classes, inputs.shape, labels.bincount().tolist()) == (["cat", "dog"], (16, 3, 8, 8), [8, 8])


def test_torchvisions_own_dataset_with_its_transforms(tmp_path, train, device):
    folder = use(
        "dataset",
        "torchvision.datasets.ImageFolder",
        f"root={make_folder(tmp_path / 'set', 20)}",
        "transform={_target_:torchvision.transforms.RandomHorizontalFlip}",
    )
    trained = train(*folder, "epochs=5", f"device={device}")
    assert (trained.metrics.val_samples, trained.metrics.val_accuracy) == (8, 1)
    assert '"cat"' in trained.folder.confusion_file.read_text()


@pytest.mark.parametrize(
    ("how", "counts"),
    [("one", [18, 6]), ("list", [18, 6]), ("dict", [20, 4]), ("three", [18, 4, 2]), ("subsets", [16, 8])],
)
def test_what_a_factory_may_return(how, counts):
    def parts(seed):
        data = load(*use("dataset", "shaped", f"how={how}"), f"seed={seed}", "shuffle=false")
        return [epoch(loader)[0] for loader in (data.train, data.val, data.test) if loader]

    assert list(map(len, parts(0))) == counts
    assert sorted(torch.cat(parts(0)).tolist()) == sorted(custom.X.tolist())
    torch.testing.assert_close(parts(0), parts(1))


def generators():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
    )


def test_batches_depend_on_the_seed_and_the_epoch_alone():
    noisy, before = (*use("dataset", "Noisy"), "batch=5"), generators()
    loader = load(*noisy).train
    expected, other_epoch = epoch(loader, 3)[0], epoch(loader, 4)[0]
    assert generators() == before
    for overrides in (["batch=3"], ["workers=2"], ["workers=1", "persistent_workers=false"]):
        torch.manual_seed(len(overrides))
        loader = load(*noisy, *overrides).train
        next(loader.batches(0))
        assert torch.equal(epoch(loader, 3)[0], expected)
    draws = torch.cat([expected, other_epoch, epoch(load(*noisy, "seed=1").train, 3)[0]])[:, 1:]
    assert len(draws.unique()) == draws.numel()


@pytest.fixture
def spawning():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.mark.slow
@pytest.mark.usefixtures("spawning")
def test_workers_as_macos_starts_them(train):
    noisy = use("dataset", "Noisy")
    assert torch.equal(epoch(load(*noisy, "workers=1").train)[0], epoch(load(*noisy).train)[0])
    result = train(*use("dataset", "unpicklable"), "workers=1").result
    assert (result.status, result.applied.workers) == ("ok", 0)
    assert any("without workers" in warning for warning in result.warnings)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_in_a_sample_shows_the_users_frames(train, workers):
    sentence, *frames = train(*use("dataset", "Breaking"), f"workers={workers}").result.reason.splitlines()
    assert sentence.startswith("ZeroDivisionError: ")
    assert "custom.py, line" in sentence
    (frame,) = [line for line in frames if "File" in line]
    assert "custom.py" in frame


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("stream", "IterableDataset"),
        ("loader", "Return the loader's .dataset"),
        ("arrays", "returned Tensor, not a Dataset"),
        ("empty", "is empty"),
        ("ragged", "not arrays of one shape"),
        ("texts", "not arrays of one shape"),
    ],
)
def test_a_dataset_that_cannot_be_used_is_explained(train, how, message):
    assert message in train(*use("dataset", "shaped", f"how={how}")).result.reason


def test_a_part_that_lacks_a_class_keeps_the_others_numbers(tmp_path):
    make_folder(tmp_path / "train", classes="abc")
    make_folder(tmp_path / "val", count=2, classes="bc")
    data = load(*use("dataset", "image_folders", f"root={tmp_path}"))
    assert data.classes == ["a", "b", "c"]
    assert epoch(data.val)[1].tolist() == [1, 1, 2, 2]
