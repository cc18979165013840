"""What a logged model takes: the schema of its inputs, and an example.

The example is made up, so that no training data ends up in the registry.
"""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import AnyType
from PIL import Image

from runner.records.inference import Sampling
from runner.records.preprocessing import Preprocessing
from runner.records.table_encoding import ColumnEncoding, TableEncoding
from runner.serving.runner_model import IMAGE, PROMPT


@dataclass(frozen=True)
class Example:
    # IMAGE or PROMPT, which are also the names of the one column. Otherwise "table" or "array".
    takes: str
    inputs: Any
    schema: Schema
    params: ParamSchema | None = None


def example_for(record: Preprocessing) -> Example | None:
    """None for a user's samples that are not one array."""
    given, shape = record.inputs, record.inputs.given_shape or record.input_shape
    if given.kind == "table":
        return _table(TableEncoding.model_validate(given.table, from_attributes=True))
    if given.kind == "text":
        first = next((token for token in record.classes if token.isalpha()), [*record.classes, "Hello"][0])
        return _prompt(first, Sampling(temperature=0) if given.tokens else Sampling())
    if given.tokens:
        row = dict.fromkeys(given.tokens.columns, "Hello")
        return Example("table", pd.DataFrame([row]), Schema([ColSpec("string", name) for name in row]))
    if not shape:
        return None
    # Arrays with other channels or another range than an image file's stay arrays.
    if given.decoding and given.decoding.channels in (1, 3) and given.array_white in (None, 255):
        return _image(shape[-2:])
    dtype = np.dtype(
        "int64" if "int" in given.dtype else "float64" if given.dtype == "float64" else "float32"
    )
    return Example("array", np.zeros((1, *shape), dtype), Schema([TensorSpec(dtype, (-1, *shape))]))


def _table(encoding: TableEncoding) -> Example:
    """The columns have no type, as MLflow would refuse integers for a double, or a number for a category."""
    row = {column.name: _typical_cell(column) for column in encoding.columns}
    return Example("table", pd.DataFrame([row]), Schema([ColSpec(AnyType(), name) for name in row]))


def _typical_cell(column: ColumnEncoding) -> float | str:
    if column.kind == "categories":
        return next(iter(column.categories), "")
    return pd.Timestamp(round(column.mean), unit="s").isoformat() if column.kind == "dates" else column.mean


def _prompt(prompt: str, usual: Sampling) -> Example:
    types = {int: "long", float: "double"}
    params = [ParamSpec(name, types[type(default)], default) for name, default in usual]
    return Example(
        PROMPT, pd.DataFrame({PROMPT: [prompt]}), Schema([ColSpec("string", PROMPT)]), ParamSchema(params)
    )


def _image(size: tuple[int, ...]) -> Example:
    height, width = size
    Image.new("L", (width, height), 128).save(file := io.BytesIO(), "PNG")
    return Example(IMAGE, pd.DataFrame({IMAGE: [file.getvalue()]}), Schema([ColSpec("binary", IMAGE)]))
