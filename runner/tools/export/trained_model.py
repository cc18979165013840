"""The job behind `export --format`: write a trial's model, read it back, and compare the two."""

import importlib.metadata
import json
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from runner.common.redaction import without_secrets
from runner.common.text import first_line
from runner.data.custom import by_part
from runner.data.input_formats import dtype_name
from runner.data.loading import make_dataset
from runner.devices.torch_private import tree_flatten, tree_leaves, tree_unflatten
from runner.errors import JobError, RequestError
from runner.inference.jobs import Progress
from runner.inference.predictor import Predictor
from runner.inference.restoring import Restored, in_project, restore
from runner.models import lora
from runner.records.export import ExportedModel, Slot
from runner.records.inference import ChosenTrial
from runner.records.preprocessing import TokenFormat
from runner.tasks import Task
from runner.tools.export import formats

# The model is traced on the first size. torch would take a size of 1 to be fixed.
_BATCHES = (3, 1, 5)
TOLERANCE = 1e-3
_READINGS = {
    "classes": "A score for each of `classes`: take the highest. A single score is that of the second class.",
    "numbers": "A value for each of `targets.names`: times `targets.std` plus `targets.mean`, if set.",
    "labels": "A logit for each of `targets.names`: the label applies above 0.",
    "masks": "A score for each of `targets.names` at each pixel: take the highest.",
    "tokens": "At each position, a logit for each of `classes` as the next token.",
}


class _Inference(nn.Module):
    """It takes plain tensors, so that its file needs none of our classes, or of the user's."""

    def __init__(self, model: nn.Module, task: Task, example: Any) -> None:
        super().__init__()
        self.model, self.task, self._structure = model, task, tree_flatten(example)[1]

    def forward(self, *inputs: Tensor) -> Any:
        outputs = self.task.infer(self.model, tree_unflatten(inputs, self._structure))
        return self.task.predictions_in(outputs)


@torch.no_grad()
def export_model(trial: ChosenTrial, progress: Progress, file: str) -> dict[str, Any]:
    restored, path = restore(trial), Path(file)
    nests = list(map(example_maker(restored), _BATCHES))
    examples = [tuple(leaf.clone() for leaf in _tensors(nest)) for nest in nests]
    if len({tree_flatten(nest)[1].num_leaves for nest in nests} | set(map(len, examples))) > 1:
        if path.suffix != ".safetensors":
            raise RequestError(
                f"{path.suffix[1:]} needs a model whose inputs are a fixed number of tensors. This one's are "
                "not. --format safetensors writes its weights alone."
            )
        nests, examples = nests[:1], examples[:1]
    original = _Inference(restored.model, restored.task, nests[0]).eval()
    expected = [original(*example) for example in examples]
    lora.merge(restored.model)
    inputs, outputs = _slots("input", nests), _slots("output", expected)
    try:
        reloaded = _write(original, examples[0], path, inputs, outputs)
        found = [reloaded(*example) for example in examples]
    except (JobError, OSError):
        raise
    except Exception as error:
        while error.__cause__ and isinstance(error.__cause__, Exception):
            error = error.__cause__
        cause = first_line(error)[:300].rstrip(".")
        if "Constraints violated" in cause:
            cause = "its code fixes the batch size or a length, as len(x) or packing a sequence does"
        raise JobError(
            f"The model cannot be written as {path.suffix[1:]}: {cause}. "
            "--format safetensors writes its weights alone."
        ) from None
    worst = float(torch.stack(list(map(distance, found, expected))).max())
    if not worst <= TOLERANCE:
        raise JobError(
            f"Read back, the model's outputs differ from the trial's by {worst:.2g} of their size, so "
            "nothing was written. Check whether its forward draws random numbers or keeps state in Python."
        )
    record, packages = restored.record, ["torch", *["onnx", "onnxruntime"] * (path.suffix == ".onnx")]
    exported = ExportedModel(
        weights=str(trial.weights_file),
        versions={name: importlib.metadata.version(name) for name in packages},
        model=trial.spec.as_config()["model"],
        inputs=inputs,
        outputs=outputs,
        reading=reading_of(restored),
        preprocessing=record,
        checked_batches=sorted(_BATCHES[: len(nests)]),
        error=worst,
    ).model_dump(mode="json")
    exported["model"] = without_secrets(exported["model"])
    Path(f"{file}.json").write_text(json.dumps(exported, indent=2) + "\n")
    return exported


def reading_of(restored: Restored) -> str:
    """How to read the model's outputs."""
    record = restored.record
    if record.inputs.tokens and record.inputs.kind == "text":
        return "At each position, a logit for each of the tokenizer's tokens as the next one."
    is_built_in = restored.task.target_kind and record.task_target.startswith("runner.")
    return _READINGS[record.targets.kind] if record.targets and is_built_in else "What run_model returns."


def _write(
    original: _Inference, example: Any, file: Path, inputs: list[Slot], outputs: list[Slot]
) -> formats.Reloaded:
    if file.suffix == ".safetensors":
        original.model = formats.as_safetensors(original.model, file)
        return original
    free = [
        {axis: Dim.DYNAMIC for axis, size in enumerate(slot.shape) if isinstance(size, str)}
        for slot in inputs
    ]
    program = torch.export.export(original, example, dynamic_shapes=(tuple(free),))
    if file.suffix == ".pt2":
        return formats.as_pt2(program, file)
    return formats.as_onnx(program, file, inputs, outputs)


def example_maker(restored: Restored) -> Callable[[int], Any]:
    """Makes the model's inputs for a batch size. They are random, unless only the task knows their form."""
    predictor = Predictor(restored)
    record, generator = restored.record, torch.Generator().manual_seed(0)
    if record.inputs.kind == "samples":
        try:
            with in_project(restored.trial):
                dataset = by_part(make_dataset(restored.spec), restored.spec.dataset)["train"]
                read = predictor.read(dataset).chunks
                samples = list(islice((each for chunk in read for each in chunk.values), max(_BATCHES)))
        except (RequestError, OSError) as error:
            raise RequestError(f"Only the trial's data shows what its model takes: {error}") from None
        return lambda size: predictor.model_inputs(samples[:size])
    if tokens := record.inputs.tokens:
        return partial(_random_tokens, tokens, generator)
    if record.inputs.kind == "text":
        context = record.facts["context"]
        return lambda size: torch.randint(
            len(record.classes),
            (size, context if size == _BATCHES[0] else min(size, context)),
            generator=generator,
        )

    def draw(size: int) -> Any:
        dtype, shape = getattr(torch, record.inputs.dtype), (size, *record.input_shape)
        if dtype.is_floating_point:
            return predictor.model_inputs(torch.randn(shape, generator=generator))
        return predictor.model_inputs(torch.randint(2, shape, generator=generator, dtype=dtype))

    return draw


def _random_tokens(format: TokenFormat, generator: torch.Generator, size: int) -> dict[str, Tensor]:
    ids = torch.randint(format.vocab_size, (size, min(format.context, 4 + size)), generator=generator)
    if format.layout != "labelled":
        return {"input_ids": ids}
    mask = torch.ones_like(ids)
    mask[0, -1], ids[0, -1] = 0, format.pad_id
    segments = {"token_type_ids": torch.zeros_like(ids)} if format.has_segments else {}
    return {"input_ids": ids, "attention_mask": mask, **segments}


def _slots(stem: str, batches: list[Any]) -> list[Slot]:
    """A size is free if it differs between the batches."""
    slots, columns = [], list(zip(*map(_tensors, batches), strict=True))
    names = [stem] if len(columns) == 1 else [f"{stem}_{number}" for number in range(len(columns))]
    if isinstance(batches[0], dict) and all(isinstance(value, Tensor) for value in batches[0].values()):
        names = [str(key) if stem == "input" else f"{stem}_{key}" for key in batches[0]]
    for name, tensors in zip(names, columns, strict=True):
        length = "length" if len(columns) == 1 else f"{name}_length"
        shape = [
            sizes[0] if len(set(sizes)) == 1 else ("batch", length, f"{length}_{axis}")[min(axis, 2)]
            for axis, sizes in enumerate(zip(*(tensor.shape for tensor in tensors), strict=True))
        ]
        slots.append(Slot(name=name, shape=tuple(shape), dtype=dtype_name(tensors[0].dtype)))
    return slots


def distance(found: Any, expected: Any) -> Tensor:
    """The largest, over the outputs, of the difference's norm over the original's."""
    errors = []
    for theirs, ours in zip(_tensors(found), _tensors(expected), strict=True):
        if theirs.shape != ours.shape:
            return torch.tensor(torch.inf, dtype=torch.float64)
        difference = (theirs.double() - ours.double()).where(theirs != ours, 0)  # Masks may hold infinity.
        errors.append(difference.norm() / ours.double().nan_to_num(0, 0, 0).norm().clamp_min(1e-12))
    return torch.stack(errors).max()


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]
