"""The keys of `dataset` that say how a table is read."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from runner.spec.values import Count, Settings, usual_spelling

# Accepts `price` for `[price]`.
_Names = Annotated[
    tuple[str, ...], BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given])
]


class TableOptions(Settings):
    target: _Names | None = None
    text: Annotated[_Names, Field(min_length=1, max_length=2)] | None = None
    ignore: _Names | None = None
    categories: _Names | None = None
    group: str | None = None
    time: str | None = None
    split_column: str | None = None
    sheet: str | None = None
    missing: _Names | None = None
    decimal: Annotated[Literal["point", "comma"], usual_spelling(point=["."], comma=[","])] | None = None
    dates: Literal["day_first", "month_first"] | None = None
    max_categories: Count = 100


class HubOptions(TableOptions):
    repo: str
    subset: str | None = None
    revision: str | None = None
    splits: dict[Literal["train", "val", "test"], str] | None = None
    image_column: str | None = None
    channels: Count = 3
    fit: Literal["crop", "pad", "stretch"] = "crop"
    skip_unreadable: bool = False
