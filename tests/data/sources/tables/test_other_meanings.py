"""Cells that could be read in two ways give the right value or a message, never a wrong one."""

import gzip

import numpy as np
import pandas as pd
import pytest

from runner.data.sources.tables.encoding import encode, read_rows
from runner.data.sources.targets import read_targets
from runner.errors import RequestError, TrialWarning
from tests.data.sources.tables.test_files import read_text
from tests.support.tables import read, read_frame

ROWS = np.arange(60)
PLAIN = pd.DataFrame({"name": np.array(["a", "b", "c"])[ROWS % 3], "price": ROWS * 7 % 60 + 0.5})


def with_column(cells, **options):
    return PLAIN.assign(x=np.resize(cells, len(ROWS))).to_csv(index=False, **options)


@pytest.mark.filterwarnings("error::runner.errors.TrialWarning")
@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (["10.0", "20.0"], [10, 20]),
        (["007", "010"], [7.0, 10.0]),
        ([True, False], [1, 0]),
        ([1, 0], ["Yes", "no"]),
    ],
)
def test_a_category_is_found_by_its_value(tmp_path, trained, given):
    encoding = read_text(tmp_path, with_column(trained), categories=["x"])[0].table_encoding
    inputs = [encode({"name": ["a", "a"], "x": cells}, encoding) for cells in (trained, given)]
    assert np.array_equal(*inputs)
    assert not np.array_equal(*inputs[0])


def test_a_new_category_is_reported(tmp_path):
    with pytest.warns(TrialWarning, match="'name' has 'z', which the model has not learned"):
        encode({"name": ["a", "z"]}, read_frame(tmp_path, PLAIN)[0].table_encoding)


@pytest.mark.parametrize("cell", ["-999", "-999.0", "-999.000000"])
def test_a_missing_number_is_found_however_many_decimals_it_has(tmp_path, cell):
    column = read_text(tmp_path, with_column(["0.25", "0.75", cell]), missing=["-999"])[
        0
    ].table_encoding.columns[-1]
    assert (column.marks_missing, 0.25 < column.mean < 0.75) == (True, True)


@pytest.mark.parametrize("cells", [["950", "1.200", "875"], ["534.704 €", "120.500 €"]])
def test_points_that_may_part_thousands_are_asked_about(tmp_path, cells):
    text = PLAIN.assign(price=np.resize(cells, len(ROWS))).to_csv(index=False, sep="\t")
    with pytest.raises(RequestError, match="could be below or above a thousand"):
        read_text(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (with_column(["50%", "0.5", "20%"]), "line 3: 'x' is '0.5', without the % of other cells"),
        (
            PLAIN.replace({"name": {"c": "Subtotal"}}).to_csv(index=False),
            "line 4 ('Subtotal') is read as data",
        ),
        (
            PLAIN.assign(price=np.resize(["1,2", "3", "2,3", "1"], 60)).to_csv(index=False),
            "add task=multilabel",
        ),
    ],
    ids=["unit", "subtotal", "labels"],
)
def test_a_doubtful_reading_is_named(tmp_path, text, warning):
    assert warning in read_text(tmp_path, text)[1]


@pytest.mark.parametrize("lists", [[[0, 1, 1], [1, 0, 0], [1, 1, 0]], [[0.12, 0.5], [0.3, 0.25]]])
@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_a_vector_is_not_taken_for_a_list_of_labels(tmp_path, lists, name):
    table = PLAIN.assign(price=[lists[row % len(lists)] for row in ROWS])
    table.to_csv(tmp_path / "t.csv", index=False)
    table.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    with pytest.raises(RequestError, match="Give each number a column"):
        read(tmp_path / name)


def test_lists_as_pandas_saves_them_are_labels():
    cells = np.array(["['a', 'b']", "['a']", "[]", "['b', 'c']", "['c']"])
    marks, info = read_targets({"tags": cells}, "auto", str)
    assert (info.kind, list(info.names)) == ("labels", ["a", "b", "c"])
    assert marks.tolist() == [[1, 1, 0], [1, 0, 0], [0, 0, 0], [0, 1, 1], [0, 0, 1]]


def test_one_word_does_not_turn_amounts_into_classes():
    with pytest.raises(RequestError, match="60: the target 'age' is 'n/a', not a number"):
        read_targets({"age": np.array([*map(str, ROWS + 0.5), "n/a"])}, "auto", str, prefers_classes=True)


def test_json_lines_may_spell_dates_unlike_the_trained_table(tmp_path):
    table = PLAIN.assign(day=pd.date_range("2021-09-13", periods=60))
    encoding = read_frame(tmp_path, table)[0].table_encoding
    table.assign(day=table.day.dt.strftime("%d/%m/%Y")).to_json(
        tmp_path / "t.jsonl", orient="records", lines=True
    )
    (rows,) = read_rows(tmp_path / "t.jsonl", encoding)
    assert np.array_equal(rows.inputs, encode(table, encoding))


def test_a_compressed_file_is_named(tmp_path):
    with pytest.raises(RequestError, match="is compressed"):
        read_text(tmp_path, gzip.compress(with_column([1]).encode()))
