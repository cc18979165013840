"""dataset=csv and dataset=npz."""

import csv
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.data.sources import arrays
from runner.data.sources.table import list_rows
from runner.errors import RequestError, TrialWarning
from tests.support.pictures import contents, make_folder, noise, read, settings

ROWS = "".join(f"set/{name}/{number}.png,{name}\n" for name in ("cat", "dog") for number in range(5))
TABLE = "path,label\n" + ROWS
FOUND = dict.fromkeys(("image", "label", "split"))


@pytest.fixture
def table(tmp_path):
    make_folder(tmp_path / "set")

    def write(text, encoding="utf-8"):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return tmp_path / "labels.csv"

    return write


def test_a_table_reads_as_its_folder_does(table, tmp_path):
    assert contents(read("csv", table(TABLE))) == contents(read("folder", tmp_path / "set"))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TABLE, "utf-8-sig"),
        (TABLE.replace(",", "\t"), "utf-16"),
        ("sep=;\n" + TABLE.replace(",", ";").replace("\n", "\r\n"), "utf-8"),
        (TABLE.replace("\n", "\r").replace(",", " , "), "utf-8"),
        ("My pets, 2024\n\n" + TABLE.replace("\n", ",,\n,,\n\n"), "utf-8"),
        ("File Name,LABEL\n" + ROWS.replace("/", "\\"), "utf-8"),
        ("image_id,class\n" + ROWS.replace(".png", ""), "utf-8"),
        (TABLE.replace("set/dog/0", "path,label\nset/dog/0"), "utf-8"),
    ],
)
def test_however_it_was_saved(table, tmp_path, text, encoding):
    found = [(entry.file, entry.label) for entry in list_rows(table(text, encoding), tmp_path, FOUND)]
    assert found == [(file, file.parent.name) for file in sorted(tmp_path.glob("set/*/*"))]


@given(
    st.lists(
        st.sampled_from(["NA", "null", "nan", "007", "1e3", "TRUE", 'a"b', "a,b;c|d", "é", "#1"]), min_size=1
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_labels_stay_text(tmp_path_factory, labels, delimiter, quoting):
    file = tmp_path_factory.getbasetemp() / "labels.csv"
    with file.open("w", newline="", encoding="utf-8") as opened:
        rows = [(label, number, f"{number}.png") for number, label in enumerate(labels)]
        csv.writer(opened, delimiter=delimiter, quoting=quoting).writerows([("label", "", "path"), *rows])
    assert [entry.label for entry in list_rows(file, file.parent, FOUND)] == labels


def test_columns_splits_and_numbered_classes(table, tmp_path):
    rows = "cat/0.png,10,Train\ncat/1.png,10,valid\ndog/0.png,2,train\ndog/1.png,2,test\n"
    names = ("dataset.image_column=Bild", "dataset.label_column=art", f"dataset.image_dir={tmp_path / 'set'}")
    data = read("csv", table("Bild,Art,split\n" + rows), *names)
    assert (data.classes, data.labels.tolist()) == (["2", "10"], [1, 1, 0, 0])
    assert {part: rows.tolist() for part, rows in data.parts.items()} == {
        "train": [0, 2],
        "val": [1],
        "test": [3],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ROWS, "no row of headings"),
        ("", "no row of headings"),
        ("path,label\n", "no rows"),
        ("path,breed\n" + ROWS, "'path', 'breed'. Say which to use: dataset.label_column"),
        ("path,label,class\n" + ROWS, "could be 'label' or 'class'"),
        (TABLE + "set/cat/9.png,\n", "line 12 .* has no label"),
        (TABLE + "set/cat/9.png,big,cat\n", "line 12 has 3 cells"),
        (TABLE + "set/cat/0.png,dog\n", r"\(line 2\) again in line 12"),
        (TABLE + "set/cat/9.png,cat\n", r"set/cat/9.png \(line 12\): there is no such file"),
        (TABLE.replace("0.png,cat", '0.png,"cat'), "line 2: the label runs over several lines"),
        (TABLE.replace("set/", ""), "set dataset.image_dir"),
        ("path,label,split\nset/cat/0.png,cat,3\n", "line 2: the split is '3'"),
        ("PK\3\4\0", "save it as 'CSV UTF-8'"),
    ],
)
def test_what_is_ambiguous_is_said(table, text, message):
    with pytest.raises(RequestError, match=message):
        read("csv", table(text))


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (TABLE.replace(",dog", ",chèvre"), "read as Windows-1252"),
        (TABLE.replace("4.png,dog", "4.png,Dog"), "'Dog' and 'dog'"),
        (TABLE + "set/cat/0.png,cat\n", "more than once.*line 12"),
    ],
)
def test_what_is_doubtful_is_said(table, text, warning):
    with pytest.warns(TrialWarning, match=warning):
        assert len(read("csv", table(text, "cp1252")).labels) == 10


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
    monkeypatch.setattr(arrays, "_CHUNK_BYTES", 400)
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
        ({"x": X, "y": Y / 2}, "the label 0.5 in row 1"),
        ({"x": X, "y": np.ones((10, 3))}, "several labels"),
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
