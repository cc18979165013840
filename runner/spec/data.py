"""The settings that decide which samples a model gets, and in which batches."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from runner.common.hub import trained_images
from runner.spec.augmentation import AugmentationSpec
from runner.spec.components import DatasetSpec, ModelSpec
from runner.spec.dataset_traits import dataset_traits
from runner.spec.framework import FrameworkSpec
from runner.spec.values import Count, Whole, absolute, usual_spelling

Shuffle = Literal[True, False, "global"]


class DataSpec(AugmentationSpec, FrameworkSpec):
    # The model has a say in the size and the normalisation of images.
    model: ModelSpec
    dataset: DatasetSpec
    batch: Count
    accumulation: Count
    balance: Annotated[Literal["none", "sampling", "weights"], usual_spelling(none=["false"])] = "none"
    seed: Whole
    shuffle: Shuffle
    drop_last: bool
    data_dir: Path
    workers: Annotated[Whole, Field(le=4096)] | Literal["all"] | None
    persistent_workers: bool

    def with_model_size(self) -> Self:
        """Unless a size is set, a Hugging Face model gets images of the size that it was trained on."""
        if self.dataset.size or self.dataset.needs_tokenizer or not self.model.hf:
            return self
        images = trained_images(self.model.hf.folder())
        dataset = self.dataset.model_copy(update={"size": images and images.size})
        return self.model_copy(update={"dataset": dataset})

    @field_validator("data_dir", mode="before")
    @classmethod
    def _absolute_data_dir(cls, given: Any) -> Path:
        return absolute(given or os.environ.get("RUNNER_DATA") or _user_cache() / "runner")

    @model_validator(mode="after")
    def _check_data_suits_model(self) -> Self:
        model, dataset, size = self.model, self.dataset, self.dataset.size
        if dataset.needs_tokenizer and not model.hf:
            raise ValueError(
                f"dataset={dataset.name} holds texts, and {model.name} has no tokenizer for them. "
                "Use model=hf model.repo=NAME."
            )
        if model.hf and dataset.task == "text" and not dataset.needs_tokenizer:
            raise ValueError(
                f"dataset={dataset.name} numbers the characters, and a Hugging Face model has tokens of its "
                'own. Use dataset=jsonl, with {"text": "..."} in each line.'
            )
        if model.task != dataset.task and not model.hf:
            fix = "dataset=shakespeare or dataset=text" if model.task == "text" else "model=gpt"
            raise ValueError(
                f"{model.name} takes {model.task}, but {dataset.name} holds {dataset.task}. Use {fix}."
            )
        if dataset_traits(dataset.target).is_table and not (model.may_take_rows or dataset.needs_tokenizer):
            fix = "Name its column of text with dataset.text=" if model.hf else "Use model=mlp"
            raise ValueError(f"{model.name} cannot take the rows of a table. {fix}.")
        for key in dataset.unused_keys:
            fix = (
                "For your own data, add dataset=folder, csv, npz, table or text"
                if key == "path"
                else "Leave it out"
            )
            raise ValueError(f"dataset={dataset.name} has no use for dataset.{key}. {fix}.")
        is_text = dataset.task == "text" or dataset.needs_tokenizer
        if is_text and self.augment != "none":
            raise ValueError("Text cannot be cropped or flipped. Use augment=none.")
        for key in self.augmentations if is_text else ():
            raise ValueError(f"{key} is not for text. Leave it out.")
        for key in self.mixing if self.batch == 1 else ():
            raise ValueError(f"{key} mixes two samples of a batch. Use batch=2 or more.")
        if self.balance == "sampling" and self.shuffle is not True:
            raise ValueError("balance=sampling draws its own order. Leave out shuffle.")
        if dataset.resize is not None and (size is None or size > dataset.resize):
            raise ValueError(
                f"dataset.resize={dataset.resize} is cropped to dataset.size. Set a size no larger."
            )
        if size is not None and model.least_size(size) != size:
            raise ValueError(
                f"{model.name} cannot take {size}-pixel images. "
                f"Use dataset.size={model.least_size(size)}, or leave it out."
            )
        return self


def _user_cache() -> Path:
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
