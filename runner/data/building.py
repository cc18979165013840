"""Giving each kind of data the loaders that suit it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from runner.common import machine
from runner.common.text import format_bytes
from runner.data import any_samples, fingerprint, input_formats
from runner.data.any_samples import Collated
from runner.data.images import DiskSplit, Split
from runner.data.loaded import Data, Examples
from runner.data.loaders.choices import (
    balancing_chances,
    choose_loader_options,
    choose_transform,
    training_sampler,
)
from runner.data.loaders.dataset_loader import DatasetLoader, LabelledSplit, SampleLayout, why_no_workers
from runner.data.loaders.loaders import (
    Loader,
    LoaderOptions,
    MaskLoader,
    PlainLoader,
    ResidentLoader,
    SlicingLoader,
    StreamingLoader,
)
from runner.data.loaders.mixing import MixingLoader
from runner.data.loaders.model_inputs import model_facts
from runner.data.loaders.sample_layout import choose_layout, refuse_image_settings, wants_images
from runner.data.loaders.sampler import Sampler, Shard
from runner.data.loaders.transforms import SampleTransform
from runner.data.sources.labelled import Labelled
from runner.data.sources.read import Features
from runner.data.text import LoadedText, ResidentText, TextData
from runner.devices import Device
from runner.devices.speedups import SpeedupFlags
from runner.errors import RequestError, warn
from runner.records.preprocessing import InputFormat
from runner.records.targets import TargetInfo
from runner.spec.data import DataSpec

# Decoded data stays on disk if it would take more than this share of the free memory.
_MEMORY_SHARE = 0.25


@dataclass(frozen=True)
class DataBuilder:
    spec: DataSpec
    device: Device
    flags: SpeedupFlags
    shard: Shard

    def from_cache(self, read: Labelled) -> Data:
        samples, info = read.samples, read.target_info
        if not samples.are_images and wants_images(self.spec, samples.shape):
            samples.shape, samples.are_images = (1, *samples.shape), True
        splits = {
            part: DiskSplit(samples, rows, torch.from_numpy(read.labels[rows]))
            for part, rows in read.parts.items()
        }
        size = sum(split.nbytes for split in splits.values())
        fits = size <= _MEMORY_SHARE * machine.likely_available_memory()
        if not fits:
            self.flags.leave_out(
                "resident_data", f"{format_bytes(size)} would crowd memory, so it streams from disk"
            )

        if samples.are_pixels:
            data = self.from_images({p: s.in_memory() for p, s in splits.items()} if fits else splits, info)
        elif fits and not samples.are_images:
            data = self._from_stored_arrays(splits, info)
        else:
            data = self.from_labelled_samples(splits, info)
        rows = read.parts["val"]
        examples = replace(data.examples, name=lambda n: read.names[rows[n]] if read.names else str(rows[n]))
        input_format = input_formats.with_source(data.input_format, read, self.spec.dataset)
        return replace(data, examples=examples, input_format=input_format)

    def from_features(self, read: Features) -> Data:
        splits = {
            part: Split(torch.from_numpy(inputs), torch.from_numpy(read.labels[part]))
            for part, inputs in read.inputs.items()
        }
        refuse_image_settings(self.spec, splits["train"].shape, "Leave them out.")
        data, rows = self._from_arrays(splits, read.target_info), read.rows["val"]
        return replace(data, examples=Examples(lambda n: str(rows[n])), table_encoding=read.table_encoding)

    def from_images(self, splits: Mapping[str, Split | DiskSplit], info: TargetInfo) -> Data:
        spec, device, flags = self.spec, self.device, self.flags
        channels, *stored = splits["train"].shape
        size, has_masks = spec.dataset.size or spec.model.least_size(max(stored)), info.kind == "masks"
        transform = choose_transform(spec, channels - has_masks, size, has_masks=has_masks)
        options = choose_loader_options(spec, device, flags, sum(split.nbytes for split in splits.values()))

        def loader(split: Split | DiskSplit, sampler: Sampler) -> Loader:
            if flags["resident_data"] and isinstance(split, Split):
                return ResidentLoader(split, sampler, transform, device)
            if flags["batched_transforms"]:
                return StreamingLoader(split, sampler, transform, device, options)
            return PlainLoader(split, sampler, transform, options)

        data = self._labelled(splits, info, loader, transform, options.workers)

        def pixels(row: int) -> Tensor:
            return transform.apart(splits["val"].sample(row))[0]

        input_format = input_formats.of_pixels(pixels(0), transform)
        return replace(data, examples=Examples(pixels=pixels), input_format=input_format)

    def from_labelled_samples(
        self, splits: Mapping[str, LabelledSplit], info: TargetInfo, layout: SampleLayout | None = None
    ) -> Data:
        layout = layout or choose_layout(splits["train"], len(info.names), self.spec)
        options = self._options_for_samples([s for s in splits.values() if not isinstance(s, DiskSplit)])

        def loader(split: LabelledSplit, sampler: Sampler) -> Loader:
            return DatasetLoader(
                split, sampler, layout, self.device, options, self.flags["batched_transforms"]
            )

        data, val = (
            self._labelled(splits, info, loader, layout.transform or layout.shape, options.workers),
            splits["val"],
        )
        pixels = None
        if (transform := layout.transform) and transform.white == 255:
            pixels = lambda n: transform.apart(layout.convert(val[n][0]))[0]  # noqa: E731
        examples = Examples(lambda n: str(val.rows[n]), pixels)
        return replace(data, examples=examples, input_format=input_formats.of_layout(layout))

    def from_any_samples(self, splits: Mapping[str, Collated], info: TargetInfo | None = None) -> Data:
        """`info` is given if the batches are pairs of inputs and the targets of a built-in task."""
        spec, dataset = self.spec, self.spec.dataset
        if spec.augmentations or dataset.mean or dataset.std:
            raise RequestError(
                "Your Dataset's samples are used as they are here. "
                f"Leave out {', '.join(spec.augmentations or ['augment'])}, dataset.mean and dataset.std, "
                "and transform them in the Dataset."
            )
        options = self._options_for_samples(list(splits.values()))
        step_samples = spec.batch * spec.accumulation * self.shard.count
        samplers = {part: self._sampler(part, split.count(step_samples)) for part, split in splits.items()}
        labels, val_labels = splits["train"].labels, splits["val"].labels
        shares = shares_of(labels, info) if info and labels is not None else None
        if spec.balance == "sampling" and labels is not None and shares is not None:
            samplers["train"].chances = balancing_chances(labels)
        loaders = {part: split.loader(samplers[part], options) for part, split in splits.items()}
        shape, facts = any_samples.describe_inputs(splits["train"].samples)
        facts["num_classes"] = len(info.names) if info else dataset.num_classes
        classes = info.classes if info else [str(number) for number in range(dataset.num_classes or 0)]
        return Data(
            train=loaders["train"],
            val=loaders["val"],
            test=loaders.get("test"),
            classes=classes,
            input_shape=shape,
            facts={name: value for name, value in facts.items() if value is not None},
            workers=options.workers,
            label_counts=val_labels.bincount() if classes and val_labels is not None else None,
            fingerprint=any_samples.fingerprint(split.samples for split in splits.values()),
            target_info=info,
            train_shares=shares,
            examples=Examples(lambda n: str(splits["val"].samples.indices[n])),
        )

    def from_text(self, text: TextData) -> Data:
        dataset, context = self.spec.dataset, self.spec.dataset.context or 1
        options = choose_loader_options(
            self.spec, self.device, self.flags, text.train.nbytes + text.val.nbytes
        )

        def loader(part: str, name: str, tokens: Tensor, limit: int | None) -> Loader:
            if len(tokens) <= context:
                raise RequestError(
                    f"The {name} text has {len(tokens):,} characters, too few for dataset.context={context}. "
                    "Use a longer text or a shorter context."
                )
            windows = min((len(tokens) - 1) // context, limit or len(tokens))
            sampler = replace(self._sampler(part, windows), context=context)
            if self.flags["resident_data"]:
                return ResidentText(tokens, sampler, self.device)
            return LoadedText(tokens, sampler, options)

        train = loader("train", "training", text.train, dataset.limit)
        val = loader("val", "validation", text.val, dataset.val_limit)
        return Data(
            train=train,
            val=val,
            test=None,
            classes=text.vocabulary,
            input_shape=(context,),
            facts={"num_classes": len(text.vocabulary), "context": context},
            workers=options.workers,
            label_counts=text.val[1 : val.sampler.samples * context + 1].bincount(),
            fingerprint=fingerprint.of_tensors([text.train, text.val], text.vocabulary),
            target_info=TargetInfo(kind="tokens", names=text.vocabulary, reason=f"{dataset.name} is text"),
            input_format=InputFormat(kind="text", dtype="int64"),
        )

    def _from_stored_arrays(self, splits: Mapping[str, DiskSplit], info: TargetInfo) -> Data:
        layout = choose_layout(splits["train"], len(info.names), self.spec)

        def load(split: DiskSplit) -> Split:
            return Split(split.in_memory().pixels.to(layout.dtype).view(-1, *layout.shape), split.labels)

        return self._from_arrays({part: load(split) for part, split in splits.items()}, info)

    def _from_arrays(self, splits: Mapping[str, Split], info: TargetInfo) -> Data:
        size = sum(split.nbytes for split in splits.values())
        choose_loader_options(self.spec, self.device, self.flags, size)  # It decides on resident_data.

        def loader(split: Split, sampler: Sampler) -> Loader:
            if self.flags["resident_data"]:
                return ResidentLoader(split, sampler, None, self.device)
            return SlicingLoader(split, sampler)

        train = splits["train"]
        data = self._labelled(splits, info, loader, train.shape, workers=0)
        return replace(data, input_format=input_formats.of_arrays(train.shape, train.pixels.dtype))

    def _labelled(
        self,
        splits: Mapping[str, Any],
        info: TargetInfo,
        loader: Callable[[Any, Sampler], Loader],
        inputs: SampleTransform | tuple[int, ...],
        workers: int,
    ) -> Data:
        """`inputs` is the transform that makes them, or the shape in which they come."""
        samplers = {part: self._sampler(part, len(split)) for part, split in splits.items()}
        labels, mean, std, has_masks = splits["train"].labels, None, None, info.kind == "masks"
        if self.spec.balance == "sampling" and info.kind != "numbers":
            samplers["train"].chances = balancing_chances(labels)
        if isinstance(inputs, SampleTransform):
            mean, std = (
                tuple(round(x, 6) for x in each.flatten().tolist()) for each in (inputs.mean, inputs.std)
            )
            shape = (len(mean), inputs.size, inputs.size)
            samplers["train"].margin = inputs.margin
            samplers["train"].draw_more = inputs.draw if inputs.draws_more else None
        else:
            shape = (inputs[0] - has_masks, *inputs[1:])  # type: ignore[assignment]
        loaders = {part: loader(split, samplers[part]) for part, split in splits.items()}
        if has_masks:
            loaders = {part: MaskLoader(inner) for part, inner in loaders.items()}
        if self.spec.mixing:
            loaders["train"] = MixingLoader(loaders["train"], self.spec, shape, info, self.device)
        val_labels = splits["val"].labels
        return Data(
            train=loaders["train"],
            val=loaders["val"],
            test=loaders.get("test"),
            classes=info.classes,
            input_shape=shape,
            facts=model_facts(shape, len(info.names)),
            workers=workers,
            label_counts=val_labels.bincount() if info.classes else val_labels.sum(0) if has_masks else None,
            fingerprint=fingerprint.of_splits(splits, info.names, self.spec.dataset.is_own_files),
            mean=mean,
            std=std,
            target_info=info,
            train_shares=shares_of(labels, info),
        )

    def _sampler(self, part: str, samples: int, what: str = "samples") -> Sampler:
        if part == "train":
            return training_sampler(self.spec, samples, self.shard, what)
        return Sampler(samples, samples, self.spec.batch, rank=self.shard.rank, processes=self.shard.count)

    def _options_for_samples(self, sent_to_workers: list[Any]) -> LoaderOptions:
        self.flags.leave_out("resident_data", "the dataset is read sample by sample")
        # Workers only if asked for: they share the files that a Dataset holds open, which not all can bear.
        workers = self.spec.workers or 0
        if workers and (obstacle := why_no_workers(sent_to_workers)):
            warn(f"Loaded without workers: the dataset cannot be sent to them ({obstacle}).")
            workers = 0
        return choose_loader_options(
            self.spec.model_copy(update={"workers": workers}), self.device, self.flags, 0
        )


def shares_of(labels: Tensor, info: TargetInfo) -> Tensor | None:
    if info.kind == "numbers":
        return None
    if info.kind == "masks":  # Of the pixels.
        return labels.sum(0) / labels.sum()
    return (labels.bincount(minlength=len(info.names)) if info.classes else labels.sum(0)) / len(labels)
