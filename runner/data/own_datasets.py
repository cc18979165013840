"""Choosing how to load the Datasets that a user's factory returns."""

from typing import Any

from runner.data import any_samples, custom, numeric_targets
from runner.data.building import DataBuilder
from runner.data.loaded import Data
from runner.data.loaders.collating_loader import Collate
from runner.spec.task_traits import Wanted


def load(made: Any, build: DataBuilder, collate: Collate | None, wanted: Wanted) -> Data:
    """Pairs of an input and a target are converted and checked. Other samples go to `collate` as they are."""
    dataset = build.spec.dataset
    if wanted in ("numbers", "labels") or (wanted == "auto" and numeric_targets.has_them(made, dataset)):
        return build.from_labelled_samples(*numeric_targets.split_datasets(made, dataset, wanted))
    if wanted in ("classes", "auto") or collate is None:
        return build.from_labelled_samples(*custom.split_datasets(made, dataset, may_ask=wanted == "auto"))
    return build.from_any_samples(any_samples.split_datasets(made, dataset), collate)
