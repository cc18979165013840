"""Tables that list images, prompts or arrays for `predict`."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from runner.common.encoding import decode_text
from runner.common.text import some_of
from runner.data.sources import image_file
from runner.data.sources.image_table import locate, matching_columns
from runner.data.sources.tables import json_lines
from runner.data.sources.tables.files import open_table
from runner.errors import RequestError
from runner.records.preprocessing import InputFormat

ENDINGS = (".csv", ".tsv", ".parquet", ".xlsx", ".xls", ".ods", ".jsonl", ".ndjson")
_HEADINGS = ("input", "inputs", "x", "features", "prompt", "text")
_IMAGE_HEADINGS = ("image", "path", "file", "filename", "image_path", "image_id")
_LINES_PER_CHUNK = 256


def read(path: Path, input_format: InputFormat, options: Mapping[str, Any]) -> Iterator[Any]:
    """The inputs that a table lists, for a model that was not trained on one."""
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        frames = _json_lines(path)
    elif input_format.kind in ("images", "text") or path.suffix.lower() == ".parquet":
        table = open_table(path, [*filter(None, [options.get("image_column")]), *_HEADINGS, *_IMAGE_HEADINGS])
        if any(Path(heading).suffix.lower() in image_file.ENDINGS for heading in table.headings):
            raise RequestError(f"{path} has no row of headings. Begin it with one, such as: path")
        frames = (chunk.to_pandas() for chunk in table.chunks(table.headings))
    else:
        raise RequestError(
            f"The model was trained on arrays, not on named columns. Save {path.name} as .npz."
        )
    folder = Path(options.get("image_dir") or path.parent)
    items = (item for frame in frames for item in as_items(frame, input_format, options))
    for row, item in enumerate(items):
        if input_format.kind != "images" or isinstance(item, list | np.ndarray):
            yield item
        elif pd.isna(item) or not str(item).strip():
            raise RequestError(f"Row {row} of {path} names no image. Fill it in, or remove the row.")
        else:
            yield locate(folder, str(item).strip())


def _json_lines(path: Path) -> Iterator[pd.DataFrame]:
    rows = (row for _, row in json_lines.objects(path))
    while block := list(islice(rows, _LINES_PER_CHUNK)):
        yield pd.DataFrame(block)


def read_prompt(path: Path) -> str:
    if not path.is_file():
        raise RequestError(f"{path} is a folder. Give a prompt, or a file of them.")
    return decode_text(path.read_bytes(), path.name).replace("\r\n", "\n")


def as_items(frame: pd.DataFrame, input_format: InputFormat, options: Mapping[str, Any]) -> Sequence[Any]:
    """Each row as an input of a model that was not trained on a table."""
    kind, headings = input_format.kind, list(map(str, frame.columns))
    if kind == "samples":
        return frame.to_dict("records")
    if kind == "arrays" and (len(headings),) == input_format.given_shape:
        return list(frame.to_numpy())
    if kind == "images":
        found = matching_columns(headings, "image", options.get("image_column"))
    else:
        found = [number for number, heading in enumerate(headings) if heading.lower() in _HEADINGS]
    if len(headings) > 1 and len(found) != 1:
        fix = (
            "Choose with dataset.image_column=NAME" if kind == "images" else "Call the inputs' column `input`"
        )
        raise RequestError(f"The table has the columns {some_of(headings, 12)}. {fix}.")
    return frame.iloc[:, found[0] if found else 0].tolist()
