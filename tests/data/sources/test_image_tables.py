"""dataset=csv."""

import csv
import re
import warnings
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.data.sources.image_table import list_rows
from runner.data.sources.labelled import number_classes
from runner.errors import RequestError, TrialWarning
from tests.support.pictures import contents, make_folder, read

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
    found = [(entry.file, entry.labels[0]) for entry in list_rows(table(text, encoding), tmp_path, FOUND)]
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
    assert [entry.labels[0] for entry in list_rows(file, file.parent, FOUND)] == labels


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
        (TABLE.replace(",", ":"), "a single column"),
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
        (TABLE.replace("4.png,dog", "4.png,NaN"), "the label 'NaN', which is learned as a class"),
        (TABLE + "set/cat/0.png,cat\n", "more than once.*line 12"),
    ],
)
def test_what_is_doubtful_is_said(table, text, warning):
    with pytest.warns(TrialWarning, match=warning):
        assert len(read("csv", table(text, "cp1252")).labels) == 10


@pytest.mark.parametrize(
    ("labels", "stray"),
    [
        ("01210", "#DIV/0!"),
        ("01210", "about 0"),
        (["cat", "dog"] * 15, "**cat**"),
        (["cat", "dog"] * 15, "cta"),
    ],
)
def test_a_dirty_cell_does_not_become_a_class_in_silence(labels, stray):
    with warnings.catch_warnings(action="error"):
        number_classes(labels, by_value=True)
    with pytest.warns(TrialWarning, match=f"may be mistakes: {re.escape(repr(stray))}"):
        assert stray in number_classes([*labels, stray], by_value=True)[1]


@pytest.mark.parametrize(
    ("text", "delimiter"),
    [
        ("My pets, 2024\n\npath;label\na.png;cat\nb.png;dog\n", ";"),
        ("path;label;note\na.png;cat;small, grey\nb.png;dog\nc.png;dog;big, old\n", ";"),
    ],
)
def test_the_sniffer_cannot_find_these_separators(table, tmp_path, text, delimiter):
    """This is why the separator is found by the headings. pandas uses the same sniffer."""
    sniffed = None
    with suppress(csv.Error):
        sniffed = csv.Sniffer().sniff(text, ",;\t|").delimiter
    assert sniffed != delimiter
    assert [entry.labels[0] for entry in list_rows(table(text), tmp_path, FOUND)][:2] == ["cat", "dog"]
