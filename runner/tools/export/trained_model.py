"""The job behind `export --format`: write a trial's model, read it back, and compare the two."""

import importlib.metadata
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from runner.common.redaction import without_secrets
from runner.common.text import first_line
from runner.data.input_formats import dtype_name
from runner.devices.torch_private import tree_leaves, tree_map
from runner.errors import JobError, RequestError
from runner.inference.jobs import Progress
from runner.inference.predictor import Predictor
from runner.inference.restoring import Restored, load_own_data, restore
from runner.records.export import ExportedModel, Slot
from runner.records.inference import ChosenTrial
from runner.tasks import Task
from runner.tools.export import formats

# The model is traced on the first size. torch would take a size of 1 to be fixed.
_BATCHES = (3, 1, 5)
_TOLERANCE = 1e-3
_READINGS = {
    "classes": "A score for each of `classes`: take the highest. A single score is that of the second class.",
    "numbers": "A value for each of `targets.names`: times `targets.std` plus `targets.mean`, if set.",
    "labels": "A logit for each of `targets.names`: the label applies above 0.",
    "masks": "A score for each of `targets.names` at each pixel: take the highest.",
    "tokens": "At each position, a logit for each of `classes` as the next token.",
}


class _Inference(nn.Module):
    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model, self.task = model, task

    def forward(self, inputs: Any) -> Any:
        return self.task.run_model(self.model, inputs)


@torch.no_grad()
def export_model(trial: ChosenTrial, progress: Progress, file: str) -> dict[str, Any]:
    restored, path = restore(trial), Path(file)
    original = _Inference(restored.model, restored.task).eval()
    examples = list(map(_example_maker(restored), _BATCHES))
    if not all(isinstance(leaf, Tensor) for leaf in tree_leaves(examples)):
        raise RequestError("An exported model takes only tensors. Have the task's split return those alone.")
    expected = list(map(original, examples))
    inputs, outputs = _slots("input", examples), _slots("output", expected)
    try:
        reloaded = _write(original, examples[0], path, inputs, outputs)
        found = list(map(reloaded, examples))
    except (JobError, OSError):
        raise
    except Exception as error:
        while error.__cause__ and isinstance(error.__cause__, Exception):
            error = error.__cause__
        raise JobError(
            f"The model cannot be written as {path.suffix[1:]}: {first_line(error)[:300].rstrip('.')}. "
            "--format safetensors writes its weights alone."
        ) from None
    worst = float(torch.stack(list(map(_error, found, expected))).max())
    if not worst <= _TOLERANCE:
        raise JobError(
            f"Read back, the model's outputs differ from the trial's by {worst:.2g} of their size, so "
            "nothing was written. Check whether its forward draws random numbers or keeps state in Python."
        )
    record, packages = restored.record, ["torch", *["onnx", "onnxruntime"] * (path.suffix == ".onnx")]
    is_built_in = record.task_target.startswith("runner.")
    exported = ExportedModel(
        weights=str(trial.weights_file),
        versions={name: importlib.metadata.version(name) for name in packages},
        model=trial.spec.as_config()["model"],
        inputs=inputs,
        outputs=outputs,
        reading=_READINGS[record.targets.kind]
        if record.targets and is_built_in
        else "What run_model returns.",
        preprocessing=record,
        checked_batches=sorted(_BATCHES),
        error=worst,
    ).model_dump(mode="json")
    exported["model"] = without_secrets(exported["model"])
    Path(f"{file}.json").write_text(json.dumps(exported, indent=2) + "\n")
    return exported


def _write(
    original: _Inference, example: Any, file: Path, inputs: list[Slot], outputs: list[Slot]
) -> formats.Reloaded:
    if file.suffix == ".safetensors":
        return _Inference(formats.as_safetensors(original.model, file), original.task)
    slots = iter(inputs)

    def free_sizes(leaf: Tensor) -> dict[int, Any]:
        return {axis: Dim.DYNAMIC for axis, size in enumerate(next(slots).shape) if isinstance(size, str)}

    program = torch.export.export(original, (example,), dynamic_shapes=(tree_map(free_sizes, example),))
    if file.suffix == ".pt2":
        return formats.as_pt2(program, file)
    return formats.as_onnx(program, file, inputs, outputs)


def _example_maker(restored: Restored) -> Callable[[int], Any]:
    """Makes the model's inputs for a batch size. They are random, unless only the task knows their form."""
    record, generator = restored.record, torch.Generator().manual_seed(0)
    if record.inputs.kind == "samples":
        try:
            loader = load_own_data(restored.trial, restored.device)[1].train
        except (RequestError, OSError) as error:
            raise RequestError(f"Only the trial's data shows what its model takes: {error}") from None
        batch = next(loader.batches(0))
        return lambda size: restored.task.split(
            loader.prepare(loader.head(batch, size), torch.contiguous_format)
        )[0]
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
            return Predictor(restored).model_inputs(torch.randn(shape, generator=generator))
        return Predictor(restored).model_inputs(torch.randint(2, shape, generator=generator, dtype=dtype))

    return draw


def _slots(stem: str, batches: list[Any]) -> list[Slot]:
    """A size is free if it differs between the batches."""
    slots, columns = [], list(zip(*map(_tensors, batches), strict=True))
    for number, tensors in enumerate(columns):
        name = stem if len(columns) == 1 else f"{stem}_{number}"
        length = "length" if len(columns) == 1 else f"{name}_length"
        shape = [
            sizes[0] if len(set(sizes)) == 1 else ("batch", length, f"{length}_{axis}")[min(axis, 2)]
            for axis, sizes in enumerate(zip(*(tensor.shape for tensor in tensors), strict=True))
        ]
        slots.append(Slot(name=name, shape=tuple(shape), dtype=dtype_name(tensors[0].dtype)))
    return slots


def _error(found: Any, expected: Any) -> Tensor:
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
