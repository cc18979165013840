import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from torch import nn

import runner
from tests.inference.conftest import finished


def scenes(folder, count, seed):
    """Wide images whose bright band has the grey value 100 in the mask."""
    random = np.random.default_rng(seed)
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    for number in range(count):
        mask = np.zeros((16, 32 + 2 * number), np.uint8)
        mask[:, (left := random.integers(16)) : left + 14] = 100
        Image.fromarray(mask * 2).convert("RGB").save(folder / f"images/{number}.png")
        Image.fromarray(mask).save(folder / f"masks/{number}.png")


def pointwise(in_channels, num_classes):
    return nn.Conv2d(in_channels, num_classes, 1)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    scenes(root / "data/train", 6, seed=0), scenes(root / "data/val", 3, seed=1)
    data = ("dataset=masks", f"dataset.path={root / 'data'}", "dataset.size=24", "dataset.fit=pad")
    trained = finished(
        root, *data, "model=lenet", f"model._target_={__name__}.pointwise", "steps=20", "lr=0.2"
    )
    trained.val = root / "data/val"
    return trained


def test_masks_are_written_at_the_images_own_size_and_in_trainings_values(trained, cli, tmp_path):
    new = shutil.copytree(trained.val / "images", tmp_path / "new/day 1")
    Image.open(new / "0.png").save(new / "0.bmp")
    assert cli("predict", trained.folder.path, "new", "--out", "found.csv").status == 0
    rows = pd.read_csv("found.csv")
    assert list(rows.prediction) == [f"found_masks/day 1/{name}.png" for name in ("0", "0_2", "1", "2")]
    for image, file in rows.to_numpy():
        true, found = np.array(Image.open(image).convert("L")) // 2, np.array(Image.open(file))
        assert found.shape == true.shape
        assert (found == true).mean() > 0.93
    from_python = runner.load(trained.folder.path).predict(np.array(Image.open(image))).prediction[0]
    np.testing.assert_array_equal(from_python, found)


def test_masks_replace_no_file_and_a_failed_run_leaves_none(trained, cli, tmp_path):
    shutil.copytree(trained.val, tmp_path / "new")
    assert "never replace" in cli("predict", trained.folder.path, "new/images", "--out", "new/masks").err
    (tmp_path / "new/images/z.png").write_bytes(b"damaged")
    assert cli("predict", trained.folder.path, "new/images", "--out", "found", "batch=1").status == 2
    assert [path.name for path in tmp_path.iterdir()] == ["new"]


def test_the_validation_masks_give_the_stored_scores(trained, evaluate):
    assert evaluate(trained) == trained.result.scores
    assert evaluate(trained, f"dataset.path={trained.val}") == {"all": trained.result.scores["val"]}
