"""The splits of a Hugging Face dataset, from the Hub or from a folder, as one table."""

import importlib.util
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from runner.common.redaction import hide_secrets
from runner.common.text import first_line
from runner.data.sources.labelled import PARTS
from runner.data.sources.tables.headings import quoted, told_apart
from runner.data.sources.tables.table import Table
from runner.errors import RequestError, warn
from runner.spec.table import HubOptions


class HubTable(Table):
    def __init__(self, source: str, splits: Mapping[str, Any]) -> None:
        """`splits` has a `datasets.Dataset` for each part."""
        self.source, self.splits = source, splits
        self.features = next(iter(splits.values())).features
        self.headings = list(self.features)
        self.parts = dict(
            zip(splits, pairwise(accumulate(map(len, splits.values()), initial=0)), strict=True)
        )
        self.known_categories = [name for name in self.headings if self.class_names(name)]

    @property
    def files(self) -> list[Path]:
        return [Path(file["filename"]) for split in self.splits.values() for file in split.cache_files]

    def class_names(self, column: str) -> list[str]:
        """Those of a ClassLabel, or of a list of them."""
        feature = self.features[column]
        feature = feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)
        return list(getattr(feature, "names", ()))

    def expected_rows(self) -> int:
        return sum(map(len, self.splits.values()))

    def chunks(self, columns: Sequence[str], rows_at_once: int | None = None) -> Iterator[pa.Table]:
        schema = self.features.arrow_schema
        for split in self.splits.values():
            present = [name for name in columns if name in split.column_names]
            for chunk in (
                split.select_columns(present).with_format("arrow").iter(rows_at_once or self.chunk_rows)
            ):
                cells = [
                    chunk[name].combine_chunks() if name in present else pa.nulls(len(chunk))
                    for name in columns
                ]
                typed = [
                    self._cast(name, each, schema.field(name).type)
                    for name, each in zip(columns, cells, strict=True)
                ]
                yield pa.table(typed, names=list(columns))

    def place(self, row: int) -> str:
        part, (start, _) = next(each for each in self.parts.items() if row < each[1][1])
        return f"{self.source}, row {row - start} of '{part}'"

    def _cast(self, name: str, cells: pa.Array, kind: pa.DataType) -> pa.Array:
        try:
            cells = cells.cast(kind)
        except pa.ArrowException:
            raise RequestError(f"In {self.source}, the splits differ in the type of '{name}'.") from None
        if not (names := self.class_names(name)):
            return cells
        spelled = pa.array(told_apart(names))
        if pa.types.is_integer(cells.type):  # A sample without a label has -1.
            return spelled.take(pc.if_else(pc.less(cells, 0), None, cells))
        return type(cells).from_arrays(cells.offsets, spelled.take(cells.values))


def open_hub_table(options: HubOptions) -> HubTable:
    found = _load(options)
    if options.splits:
        if lacking := [name for name in options.splits.values() if name not in found]:
            raise RequestError(
                f"{options.repo} has the splits {quoted(found, 12)}, not {quoted(lacking)}. "
                "Correct dataset.splits."
            )
        names: Mapping[Any, str] = options.splits
    else:
        names = {PARTS[name.lower()]: name for name in found if name.lower() in PARTS}
        names = {"train": next(iter(found))} if len(found) == 1 else names
        fix = "Choose with 'dataset.splits={train:NAME,val:NAME}'."
        if "train" not in names:
            raise RequestError(f"{options.repo} has the splits {quoted(found, 12)}. {fix}")
        if unused := [name for name in found if name not in names.values()]:
            warn(f"These splits of {options.repo} are not used: {quoted(unused)}. {fix}")
    return HubTable(options.repo, {part: found[names[part]] for part in PARTS.values() if part in names})


def _load(options: HubOptions) -> Mapping[str, Any]:
    if not importlib.util.find_spec("datasets"):
        raise RequestError("dataset=hf needs the extra `hf`: pip install datasets")
    import datasets  # Imported here because it is optional, and takes a second or two.

    repo = os.path.expanduser(options.repo)  # noqa: PTH111 (pathlib raises on `~nobody`)
    folder = Path(repo)
    if folder.is_file():
        raise RequestError(f"{repo} is a file. Give its folder, or use dataset=table dataset.path=FILE.")
    if not folder.is_dir() and (repo.startswith((".", "/", "~")) or repo.count("/") > 1):
        raise RequestError(f"There is no folder {repo}. Give one, or a name on the Hub such as owner/name.")
    try:
        if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
            loaded = datasets.load_from_disk(repo)
        else:
            loaded = datasets.load_dataset(
                repo, options.subset, revision=options.revision, trust_remote_code=False
            )
    except Exception as error:  # The library passes on the errors of its readers and of its HTTP client.
        raise RequestError(f"Cannot load {repo}: {_explain(error, folder.is_dir())}") from None
    return loaded if isinstance(loaded, Mapping) else {"train": loaded}


def _explain(error: Exception, is_folder: bool) -> str:
    from huggingface_hub import get_token

    cause = first_line(error.__cause__ or error)
    said = hide_secrets(cause.replace(token, "***") if (token := get_token()) else cause).rstrip(".")
    if "Config name is missing" in said or "BuilderConfig" in said:
        return f"{' '.join(str(error).splitlines()[:2])} Choose one with dataset.subset=NAME."
    if "trust_remote_code" in str(error) or "scripts are no longer supported" in said:
        return "it is built by a script, and downloaded code is never run. Use a copy in Parquet."
    if is_folder:
        return f"{said}. Check the files in that folder."
    if isinstance(error, FileNotFoundError):
        return f"{said}. Check dataset.repo. For a private dataset, log in with `hf auth login`."
    return f"the Hub cannot be reached ({said}). Check the network, or give a folder as dataset.repo."
