"""dataset=hf, on folders that the real library wrote."""

import numpy as np
import pytest
from PIL import Image

from runner.data.sources.cache import Cache
from runner.data.sources.read import read_own_files
from runner.errors import RequestError
from tests.support import spec_of
from tests.support.pictures import noise
from tests.support.tables import assert_same, houses, read_frame

pytestmark = pytest.mark.slow


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    library = pytest.importorskip("datasets")
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(library.config, "HF_HUB_OFFLINE", True)
    return library


def read(folder, *overrides):
    dataset = spec_of("model=mlp", "dataset=hf", f"dataset.repo={folder}", *overrides).dataset
    return read_own_files(dataset, Cache(folder.parent / "data"))


@pytest.mark.parametrize("is_parquet", [False, True])
def test_its_splits_give_what_the_same_rows_give_in_a_file(tmp_path, datasets, is_parquet):
    table, folder = houses(), tmp_path / "houses"
    splits = {"train": table[:45], "validation": table[45:]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_pandas(rows) for name, rows in splits.items()})
    if is_parquet:
        for name, rows in saved.items():
            rows.to_parquet(folder / f"{name}.parquet")
    else:
        saved.save_to_disk(folder)
    in_file, _ = read_frame(tmp_path, table.assign(set=["train"] * 45 + ["val"] * 15), split_column="set")
    assert_same(read(folder, "dataset.target=price"), in_file)


def test_images_keep_their_pixels_and_the_names_of_their_classes(tmp_path, datasets):
    features = datasets.Features(image=datasets.Image(), kind=datasets.ClassLabel(names=["dog", "cat"]))
    columns = {"image": [Image.fromarray(noise(n)) for n in range(10)], "kind": [0, 1] * 5}
    datasets.Dataset.from_dict(columns, features).save_to_disk(tmp_path / "pets")
    data = read(tmp_path / "pets", "dataset.size=8")
    assert [data.classes[label] for label in data.labels] == ["dog", "cat"] * 5
    np.testing.assert_array_equal(data.samples.read([3])[0], noise(3).transpose(2, 0, 1))


def test_a_missing_folder_is_named(tmp_path, datasets):
    with pytest.raises(RequestError, match="There is no folder"):
        read(tmp_path / "absent")
