"""Tables as the inputs of `predict`."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from runner.common.encoding import decode_text
from runner.common.text import first_line, some_of
from runner.errors import RequestError
from runner.records.preprocessing import InputFormat
from runner.spec.components import DatasetSpec

ENDINGS = (".csv", ".tsv", ".parquet", ".xlsx", ".xls", ".jsonl")
_ROWS_PER_CHUNK = 8192


def read(path: Path, input_format: InputFormat) -> Iterator[pd.DataFrame]:
    raise RequestError(f"{path} is a table, which this model does not take. Give images or an .npz file.")


def read_prompt(path: Path) -> str:
    if not path.is_file():
        raise RequestError(f"{path} is a folder. Give a prompt, or a file of them.")
    return decode_text(path.read_bytes(), path.name).replace("\r\n", "\n")


def as_frame(given: Any) -> pd.DataFrame:
    """From a DataFrame, a row as a dict or a Series, a dict of columns, or a list of rows."""
    is_row = isinstance(given, Mapping) and all(np.ndim(value) == 0 for value in given.values())
    try:
        return pd.DataFrame([given] if is_row or isinstance(given, pd.Series) else given)
    except (TypeError, ValueError) as error:
        raise RequestError(
            f"The model takes a table, and this {type(given).__name__} is none ({first_line(error)}). "
            "Give a DataFrame, or dicts from column to value."
        ) from None


def slices(frame: pd.DataFrame) -> Iterator[pd.DataFrame]:
    return (frame.iloc[start : start + _ROWS_PER_CHUNK] for start in range(0, len(frame), _ROWS_PER_CHUNK))


def as_items(
    frame: pd.DataFrame, input_format: InputFormat, dataset: DatasetSpec, folder: Path
) -> Sequence[Any]:
    """Each row as an input of a model that was not trained on a table."""
    if input_format.kind == "samples":
        return frame.to_dict("records")
    if frame.shape[1] == 1 and input_format.given_shape != (1,):
        return frame.iloc[:, 0].tolist()
    if input_format.kind == "arrays":
        return list(frame.to_numpy())
    raise RequestError(f"The table has the columns {some_of(list(frame.columns))}. Keep only the inputs'.")
