"""What each built-in dataset supports. It is stated here because the parent cannot import their modules."""

from dataclasses import dataclass

from runner.spec.fine_tuning import JsonlOptions
from runner.spec.table import HubOptions, TableOptions
from runner.spec.values import Settings

HUB = "runner.data.sources.tables.hub"
JSONL = "runner.data.sources.texts.jsonl.read_jsonl"


@dataclass(frozen=True)
class DatasetTraits:
    """The defaults are those of a user's factory."""

    # The keys of `dataset` that it has no use for, which are refused rather than ignored.
    unused_keys: tuple[str, ...] = ()
    # Whether it is a source that lists the user's files, which are then decoded and cached.
    reads_own_files: bool = False
    # Whether it is known to come without a test set, unless `holdout` makes one.
    lacks_test_set: bool = False
    # Whether its samples are known to be a table's rows, which no model for images takes.
    is_table: bool = False
    # What checks the keys that are its own.
    options: type[Settings] | None = None
    # Whether it holds texts, which a model's tokenizer must read.
    needs_tokenizer: bool = False


_NOT_FOR_TEXT = (
    "size",
    "resize",
    "holdout",
    "mean",
    "std",
    "split_seed",
    "val_split",
    "num_classes",
    "folds",
)
_OWN_FILES = DatasetTraits(("val_split", "num_classes"), reads_own_files=True)
_NOT_FOR_ROWS = ("val_split", "num_classes", "size", "resize", "mean", "std")
# By the name of a factory, or of its module.
_TRAITS = {
    "runner.data.builtin": DatasetTraits(
        ("path", "val_share", "split_seed", "val_split", "num_classes", "context"), lacks_test_set=True
    ),
    "runner.data.text": DatasetTraits(_NOT_FOR_TEXT),
    "runner.data.text.downloaded": DatasetTraits(("path", *_NOT_FOR_TEXT)),
    "runner.data.sources.arrays": _OWN_FILES,
    "runner.data.sources.folder": _OWN_FILES,
    "runner.data.sources.masks": DatasetTraits((*_OWN_FILES.unused_keys, "resize"), reads_own_files=True),
    "runner.data.sources.image_table": _OWN_FILES,
    "runner.data.sources.tables.source": DatasetTraits(
        _NOT_FOR_ROWS,
        reads_own_files=True,
        is_table=True,
        options=TableOptions,
    ),
    HUB: DatasetTraits(("val_split", "num_classes", "path"), reads_own_files=True, options=HubOptions),
    JSONL: DatasetTraits(_NOT_FOR_ROWS, options=JsonlOptions, needs_tokenizer=True),
    "runner.data.sources.texts.published": DatasetTraits(
        (*_NOT_FOR_ROWS, "path", "val_share", "split_seed", "holdout", "folds"), needs_tokenizer=True
    ),
}


def dataset_traits(target: str) -> DatasetTraits:
    return _TRAITS.get(target) or _TRAITS.get(target.rpartition(".")[0], DatasetTraits())
