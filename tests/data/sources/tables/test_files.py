"""A file as people save it gives the clean file's result, or a message that names the cell."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.common import machine
from runner.data.sources.tables import csv_file, transposing, workbook
from runner.data.sources.tables.numbers import parse_numbers
from runner.errors import RequestError
from tests.support.tables import assert_same, houses, read, read_frame

TABLE = houses()
GERMAN = str.maketrans(",.", ".,")


def as_csv(table=TABLE, **options):
    return table.to_csv(index=False, **options)


def spelled(**forms):
    return TABLE.assign(**{name: TABLE[name].map(form, na_action="ignore") for name, form in forms.items()})


def with_line(number, change):
    lines = as_csv().splitlines()
    lines[number - 1] = change(lines[number - 1])
    return "\n".join(lines)


def with_cell(column, cell):
    """It is in line 12."""
    table = TABLE.astype({column: object})
    table.loc[10, column] = cell
    return as_csv(table)


def read_text(folder, content, **keys):
    (folder / "saved.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read(folder / "saved.csv", **keys)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return read_frame(tmp_path_factory.mktemp("clean"), TABLE)[0]


SAVED = {
    "tabs": as_csv(sep="\t", lineterminator="\r\n"),
    "decimal commas": "sep=;\n" + as_csv(sep=";", decimal=",", date_format="%d.%m.%Y"),
    "thousands": as_csv(spelled(area="{:,.2f}".format), date_format="%m/%d/%y"),
    "german": as_csv(spelled(price=lambda x: f"{x:,.2f} €".translate(GERMAN)), sep=";").encode("cp1252"),
    "signs": as_csv(spelled(price="${:,.2f}".format, rate="{}%".format, area="{} m²".format)),
    "month names": as_csv(date_format="%d %b %Y"),
    "NA": as_csv(na_rep="NA"),
    "question marks": as_csv(na_rep="?"),
    "title": "House prices, 2020 to 2022\n\n,,,,\n"
    + as_csv().replace("\n", "\n\n")
    + "Source: the registry\n",
    "totals": as_csv() + f"Total,,,,{TABLE.price.sum()}\n",
    "joined": "\ufeff" + as_csv(TABLE[:30]) + "\ufeff" + as_csv(TABLE[30:]),
    "spaces": as_csv().replace(",", " , "),
    "utf-16": as_csv(sep="\t").encode("utf-16"),
    "capitals": as_csv(TABLE.rename(columns=str.upper)).replace("York", "YORK", 3),
    "index": TABLE.to_csv(),
}


@pytest.mark.parametrize("name", SAVED)
def test_text_as_people_save_it(tmp_path, clean, name):
    assert_same(read_text(tmp_path, SAVED[name])[0], clean)


def save_second_sheet(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About": ["House prices"]}).to_excel(book, sheet_name="Notes")
        TABLE.to_excel(book, sheet_name="Sales", index=False, startrow=3, startcol=1)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.parquet", TABLE.astype({"town": "category"}).to_parquet),
        ("a.jsonl", lambda path: TABLE.to_json(path, orient="records", lines=True, date_format="iso")),
        ("a.xlsx", save_second_sheet),
    ],
)
def test_other_formats(tmp_path, clean, name, save):
    save(tmp_path / name)
    assert_same(read(tmp_path / name)[0], clean)


def test_a_file_read_in_many_pieces_is_the_same_even_if_it_turns_irregular(tmp_path, monkeypatch):
    table = houses(600)
    whole = read_frame(tmp_path, table)[0]
    monkeypatch.setattr(csv_file, "_BLOCK_BYTES", 1)
    monkeypatch.setattr(transposing, "_BYTES_AT_ONCE", 8000)
    assert_same(read_text(tmp_path, as_csv(table) + "Source: the registry\n")[0], whole)


@given(st.lists(st.integers(-(10**11), 10**11), min_size=1), st.sampled_from(",' "), st.booleans())
def test_numbers_are_read_back_however_they_are_grouped(cents, gap, is_german):
    cells = [f"{each / 100:,.2f}".replace(",", gap) for each in cents]
    cells = [cell.translate(GERMAN) for cell in cells] if is_german else cells
    np.testing.assert_array_equal(parse_numbers(pa.array(cells), is_german), np.array(cents) / 100)


@pytest.mark.parametrize(
    ("cells", "keys", "values"),
    [
        (["1,200", "3,400"], {"decimal": "point"}, [1200, 3400]),
        (["1,200", "3,400"], {"decimal": "comma"}, [1.2, 3.4]),
        (["01/02/1970", "01/03/1970"], {"dates": "month_first"}, [86_400, 2 * 86_400]),
    ],
)
def test_what_has_two_readings_is_asked_for(tmp_path, cells, keys, values):
    table = pd.DataFrame({"size": cells * 10, "price": range(100, 2100, 100)})
    with pytest.raises(RequestError, match=f"line 2: 'size' is '{cells[0]}'.*dataset.{next(iter(keys))}="):
        read_frame(tmp_path, table, wanted="numbers")
    data, _ = read_frame(tmp_path, table, wanted="numbers", **keys)
    assert data.table_encoding.columns[0].mean == pytest.approx(
        np.resize(values, 20)[data.rows["train"]].mean()
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_cell("area", "large"), "line 12: 'area' is 'large', not a number"),
        (with_cell("area", "inf"), "line 12: 'area' is 'inf'"),
        (with_cell("price", "12,5"), "line 12: 'price' is '12,5'"),
        (with_cell("sold", "2021-02-30"), "line 12: 'sold' is '2021-02-30', not a date"),
        (with_line(12, lambda line: line + ",7"), "line 12 has 6 cells for 5 headings"),
        (with_line(12, lambda line: '"' + line), "line 12"),
        ("area,price\n", "too few rows"),
        ("", "no rows"),
        (b"\x89PNG\r\n\x1a\n\0\0", "not UTF-8 text"),
        (b"PAR1 and no more", "damaged"),
        (b"PK\x03\x04 and no more", "cannot be read as a workbook"),
        (",".join(["price", *map(str, range(10_000))]), "10,001 columns; the limit is 10,000"),
    ],
    ids=range(12),
)
def test_what_cannot_be_read_is_named(tmp_path, content, message):
    with pytest.raises(RequestError, match=message):
        read_text(tmp_path, content)


def test_too_large_a_file_is_refused_before_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "likely_available_memory", lambda: 500)
    monkeypatch.setattr(workbook, "MAX_BYTES", 500)
    with pytest.raises(RequestError, match=r"of memory for 6\d rows of 4 inputs"):
        read_text(tmp_path, with_cell("area", "large"))
    TABLE.to_excel(tmp_path / "a.xlsx")
    with pytest.raises(RequestError, match="unpacks to more than the limit"):
        read(tmp_path / "a.xlsx")
