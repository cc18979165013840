"""Labels that stand in for missing ones, and folders that are not classes."""

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from runner.cli.main import main
from runner.errors import RequestError, TrialWarning
from tests.support.batches import load
from tests.support.custom import use
from tests.support.pictures import make_folder, noise, read, save, settings


def put(root, *folders):
    for number, folder in enumerate(folders * 2):
        save(root / folder / f"{number}.png", noise(number))
    return root


def test_tiny_imagenets_layout_is_refused_before_anything_runs(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = put(tmp_path / "set", "train/red/images", "train/blue/images", "val/images", "test/images")
    assert main(settings("folder", root)) == 2
    assert "labelled 'images', which looks like a placeholder" in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / "outputs").exists()


@pytest.mark.parametrize("placeholder", ["bb", "unknown"])
def test_an_unlabelled_test_set_is_left_out_with_its_class(tmp_path, placeholder):
    root = make_folder(tmp_path / "set/train", 5, "abc").parent
    put(root, f"test/{placeholder}")
    with pytest.warns(TrialWarning, match=f"labelled '{placeholder}'.*The test set is left out"):
        data = read("folder", root)
    assert data.classes == ["a", "b", "c"]
    assert {part: np.bincount(data.labels[rows]).tolist() for part, rows in data.parts.items()} == {
        "train": [4, 4, 4],
        "val": [1, 1, 1],
    }


@pytest.mark.parametrize("folders", [("images", "masks"), ("seg_train/cat", "seg_test/cat")])
def test_folders_that_are_not_classes_are_named(tmp_path, folders):
    with pytest.warns(TrialWarning, match=f"count as classes, but do not look like any: .*{folders[1][:5]}"):
        read("folder", put(tmp_path / "set", *folders))


def arrays(tmp_path, **labels):
    inputs = {
        key.replace("y", "x"): np.random.default_rng(number).random((len(values), 3))
        for number, (key, values) in enumerate(labels.items())
    }
    np.savez(tmp_path / "set.npz", **inputs, **labels)
    return read("npz", tmp_path / "set.npz")


@pytest.mark.parametrize(
    ("labels", "warning"),
    [
        ({"y": [0, 1] * 5, "y_test": [-1] * 4}, "labelled '-1'.*left out"),
        ({"y": [0, 1] * 5, "y_test": [0] * 10}, "All 10 test samples have the label '0'"),
        ({"y": [0, 1, -1] * 5}, "5 training samples have the label '-1', which is learned as a class"),
        ({"y": [0, 1] * 5, "y_val": [0, 1, 2]}, "No training sample is of the class '2'"),
    ],
)
def test_doubtful_labels_are_named(tmp_path, labels, warning):
    with pytest.warns(TrialWarning, match=warning):
        arrays(tmp_path, **labels)


@pytest.mark.filterwarnings("error::runner.errors.TrialWarning")
def test_minus_one_beside_one_is_a_class(tmp_path):
    assert arrays(tmp_path, y=[-1, 1] * 5).classes == ["-1", "1"]


def competition(part, label):
    inputs = torch.randn(30, 3)
    parts = {"train": TensorDataset(inputs[:20], torch.arange(20) % 2)}
    return parts | {part: TensorDataset(inputs[20:], torch.full((10,), label))}


@pytest.mark.filterwarnings("ignore:There are only")
def test_a_users_dataset_is_checked_too():
    def given(part, label):
        return load(*use("dataset", f"{__name__}.competition", f"part={part}", f"label={label}"))

    with pytest.raises(RequestError, match=r"No validation sample .* labelled '2'"):
        given("val", 2)
    with pytest.raises(RequestError, match=r"the label -1\..* placeholder"):
        given("test", -1)
    with pytest.warns(TrialWarning, match="The test set is left out"):
        data = given("test", 2)
    assert (data.classes, data.val.sampler.samples, data.test) == (["0", "1"], 4, None)
