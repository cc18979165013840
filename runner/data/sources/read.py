"""Reading the user's data files as the settings ask, in the parent first and then in each trial."""

import os
import pkgutil
from dataclasses import replace

from runner.common import targets
from runner.data.sources.cache import Cache
from runner.data.sources.labelled import Labelled, divide
from runner.errors import RequestError
from runner.spec.components import DatasetSpec


def read_own_files(dataset: DatasetSpec, cache: Cache) -> Labelled:
    reader = pkgutil.resolve_name(dataset.target)
    targets.check_arguments(dataset.target, reader, dataset.arguments)
    size = {"size": dataset.resize or dataset.size} if "size" in targets.parameters(reader) else {}
    assert dataset.path is not None
    if not os.access(dataset.path, os.R_OK):
        raise RequestError(f"Cannot read {dataset.path}. Make it readable, or correct dataset.path.")
    read: Labelled = reader(dataset.path, cache, **size, **dataset.arguments)
    return replace(read, parts=divide(read.parts, read.labels, read.classes, dataset))
