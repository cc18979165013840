"""dataset=npz."""

import zipfile

import numpy as np
import pytest
import torch

from runner.data.sources import arrays, npz_file
from runner.errors import RequestError, TrialWarning
from tests.support.batches import epoch, load
from tests.support.custom import use
from tests.support.pictures import noise, read, settings

X, Y = noise(0, (10, 6, 6, 3)), np.arange(10) % 2


def npz(tmp_path, *overrides, **named):
    np.savez_compressed(tmp_path / "set.npz", **named)
    return read("npz", tmp_path / "set.npz", *overrides)


@pytest.mark.parametrize(
    "named",
    [
        {"x": X, "y": Y},
        {"arr_0": X.transpose(0, 3, 1, 2), "arr_1": Y[:, None]},
        {"images": X / 255, "labels": np.eye(2)[Y]},
        {"X": X.astype(">f4"), "Y": Y.astype(float)},
        {"data": np.asfortranarray(X), "target": Y.astype(str)},
        {"x": X.astype(np.uint16) * 257, "y": Y.astype(bytes)},
        {"x_train": X[:8], "y_train": Y[:8], "x_test": X[8:], "y_test": Y[8:]},
        {"train_images": X[:8], "train_labels": Y[:8], "val_images": X[8:], "val_labels": Y[8:]},
    ],
)
def test_arrays_however_they_were_saved(tmp_path, named, monkeypatch):
    monkeypatch.setattr(npz_file, "_CHUNK_BYTES", 400)
    data = npz(tmp_path, **named)
    assert np.array_equal(data.samples.read(range(10)), X.transpose(0, 3, 1, 2))
    assert (data.classes, data.labels.tolist()) == (["0", "1"], Y.tolist())
    assert [len(rows) for rows in data.parts.values()] == [8, 2]


def test_other_numbers_are_not_rounded_and_classes_keep_their_names(tmp_path):
    values = np.random.default_rng(0).random((10, 6, 6), np.float32)
    keys = ("dataset.inputs_key=scans", "dataset.labels_key=ill")
    data = npz(tmp_path, *keys, scans=values, ill=2 * Y, classes=["no", "maybe", "yes"])
    assert np.array_equal(data.samples.read(range(10))[:, 0], values)
    assert [data.classes[label] for label in data.labels[:2]] == ["no", "yes"]


def test_features_are_learned(tmp_path, train, device):
    labels = np.arange(200) % 4
    np.savez(
        tmp_path / "set.npz", x=5 * np.eye(4)[labels] + np.random.default_rng(0).random((200, 4)), y=labels
    )
    trained = train(*settings("npz", tmp_path / "set.npz"), "epochs=3", f"device={device}")
    assert (trained.result.applied.input_shape, trained.metrics.val_accuracy) == ((4,), 1)
    assert "takes square images" in train(*settings("npz", tmp_path / "set.npz"), "model=lenet").result.reason


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"x": X, "y": Y.astype(object)}, "'y' holds Python objects"),
        ({"a": X, "b": Y}, "arrays a, b. Say which holds the inputs"),
        ({"x": X, "images": X, "y": Y}, "could be 'x' or 'images'"),
        ({"x": X, "y": Y[:9]}, "9 labels for 10 samples"),
        ({"x": X, "y": 0 * Y}, "only the class '0'"),
        ({"x": X[:0], "y": Y[:0]}, "is empty"),
        ({"x": np.where(Y[:, None], np.nan, 1), "y": Y}, "NaN or infinity in row 1"),
    ],
)
def test_wrong_arrays_are_explained(tmp_path, named, message):
    with pytest.raises(RequestError, match=message):
        npz(tmp_path, **named)


def test_a_damaged_or_vast_file_is_refused(tmp_path, monkeypatch):
    file = tmp_path / "set.npz"
    np.savez(file, y=Y)
    with zipfile.ZipFile(file, "a") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "u1", "fortran_order": False, "shape": (10, 10**12)}
        )
    with pytest.raises(RequestError, match="not as long as its header says"):
        read("npz", file)
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(RequestError, match="not a whole"):
        read("npz", file)
    monkeypatch.setattr(arrays, "MAX_BYTES", 1000)
    with pytest.raises(RequestError, match=r"limit of 1\.00 kB"):
        npz(tmp_path, x=X, y=Y)


RANDOM = np.random.default_rng(0)
SERIES = RANDOM.normal(size=(40, 100, 6)).astype(np.float32)
TOKENS = RANDOM.integers(2, 50, (40, 20))


def saved(tmp_path, inputs):
    """Settings for these inputs. The first 32 are trained on, in order."""
    labels = np.arange(len(inputs)) % 2
    np.savez(tmp_path / "set.npz", x=inputs[:32], y=labels[:32], x_val=inputs[32:], y_val=labels[32:])
    return *settings("npz", tmp_path / "set.npz"), "shuffle=false", "batch=8"


def batches(tmp_path, inputs, *overrides):
    return epoch(load(*saved(tmp_path, inputs), *overrides).train)[0]


@pytest.mark.filterwarnings("error::runner.errors.TrialWarning")
@pytest.mark.parametrize(
    ("inputs", "overrides"),
    [
        (SERIES, ()),
        (SERIES, ("engine=plain",)),
        (SERIES.transpose(0, 2, 1), ()),
        (SERIES.reshape(40, 3, 10, 20), ()),
        (SERIES.reshape(40, 2, 3, 10, 10), ()),
        (SERIES.reshape(40, 20, 30), ("dataset.images=false",)),
        (noise(0, (40, 100, 6)), ()),
        (noise(0, (40, 20, 20)), ("dataset.images=false",)),
        (TOKENS, ()),
    ],
)
def test_other_arrays_than_pixels_reach_the_model_as_they_are(tmp_path, inputs, overrides):
    assert torch.equal(batches(tmp_path, inputs, *overrides), torch.tensor(inputs[:32]).float())


@pytest.mark.parametrize(
    ("inputs", "overrides", "shape", "warning"),
    [
        (SERIES[:, :96].reshape(40, 24, 24), (), (1, 24, 24), r"read as images of shape \(1, 24, 24\)"),
        (SERIES.reshape(40, 10, 20, 3), (), (3, 10, 20), r"read as images of shape \(3, 10, 20\)"),
        (noise(0, (40, 20, 30)), (), (1, 30, 30), "stretched from 20x30"),
        (SERIES.reshape(40, 1, 20, 30), ("dataset.size=20",), (1, 20, 20), "one of 20x30 loses 33%"),
        (SERIES, use("model", "convolutional"), (1, 100, 6), r"so it gets them as \(1, 100, 6\)"),
        (TOKENS + 2**30, (), (20,), "rounds values as large as 1073741873"),
        (TOKENS + 2.0**30, (), (20,), "converted to float32, which rounds"),
    ],
)
def test_every_change_of_shape_or_value_is_named(tmp_path, inputs, overrides, shape, warning):
    for _ in ("decoded", "from the cache"):
        with pytest.warns(TrialWarning, match=warning):
            assert batches(tmp_path, inputs, *overrides).shape[1:] == shape


def test_image_settings_are_refused_for_a_time_series(tmp_path):
    with pytest.raises(RequestError, match=r"shape \(100, 6\).*dataset.images=true"):
        batches(tmp_path, SERIES, "augment=flip")


@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", ">i4", "i8", "u8"])
@pytest.mark.parametrize("shape", [(20,), (4, 5)])
def test_whole_numbers_reach_an_embedding_whole(tmp_path, dtype, shape):
    tokens = TOKENS.reshape(40, *shape)
    given = batches(tmp_path, tokens.astype(dtype), *use("model", "embedding"))
    torch.testing.assert_close(given, torch.from_numpy(tokens[:32]), rtol=0, atol=0)


def test_an_embedding_learns_from_tokens(tmp_path, train, device):
    tokens = np.column_stack([np.arange(40) % 2, TOKENS[:, 0] % 4 + 2])
    trained = train(
        *saved(tmp_path, tokens), *use("model", "embedding"), "lr=0.05", "epochs=5", f"device={device}"
    )
    assert trained.metrics.val_accuracy == 1
    assert trained.weights["0.weight"].shape == (50, 4)
