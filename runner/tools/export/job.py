"""The job that a child process does for `export`. Failures are returned, not raised."""

import importlib.metadata
import traceback
import warnings
from itertools import count
from pathlib import Path

import torch
from torch import Tensor, nn

from runner import devices
from runner.backends.torch.activations.blocks import Block, find_blocks, named_blocks
from runner.backends.torch.building import build_model_and_task
from runner.common import machine
from runner.common.text import first_line, format_bytes, some_of
from runner.data.loaded import Data
from runner.devices import failures
from runner.devices.speedups import SpeedupFlags
from runner.errors import RequestError, StorageError, TrialWarning, UnsupportedError, warn
from runner.inference.restoring import load_trained
from runner.records.export import Export, Sgd, Slot
from runner.records.files import read_record, replacing
from runner.records.outputs import TrialFolder
from runner.records.result import Confusion
from runner.spec import Spec
from runner.tasks import Task
from runner.tasks.building import load_task_data
from runner.tools.export.objective import Objective, stored_name
from runner.tools.export.obstacles import naming_the_obstacle
from runner.tools.export.tracing import Layout, trace

_SGD = "torch.optim.SGD"
_DEFAULT_SGD = Sgd(lr=0.01, momentum=0.9)


class _TooLargeError(Exception):
    pass


def export_program(spec: Spec, weights: str | None, file: Path) -> Export:
    """`file` is written only if the program has passed every check."""
    record = Export(status="ok", config=spec.as_config(), weights=weights)
    with warnings.catch_warnings(record=True, action="always", category=TrialWarning) as caught:
        try:
            _export(spec, record, file)
        except _TooLargeError as error:
            record.status, record.reason = "oom", str(error)
        except StorageError as error:
            record.status, record.reason = "error", str(error)
        except Exception as error:
            traceback.print_exc()
            status, reason = failures.explain(error, spec, None)
            record.status = status if status in ("oom", "unsupported") else "error"
            record.reason = reason.removesuffix(failures.SEE_LOG)
    record.notes += dict.fromkeys(str(each.message) for each in caught or () if each.category is TrialWarning)
    return record


def _export(spec: Spec, record: Export, file: Path) -> None:
    try:  # Imported here, so that a broken install gets a clear message.
        from runner.tools.export import check, program
    except (ImportError, OSError) as error:
        raise UnsupportedError(
            f"ExecuTorch does not load beside torch {torch.__version__}: {first_line(error)}. "
            "This pair works: pip install executorch==1.5.1 'torch==2.14.*' torchvision"
        ) from error
    record.versions = {name: importlib.metadata.version(name) for name in ("torch", "executorch")}
    objective, task, data = _build(spec, record.weights)
    record.classes, record.mean, record.std = data.classes, data.mean, data.std
    batches = _full_batches(data, task, spec.batch, check.STEPS)
    blocks = _blocks(objective.model, spec, record)
    sgd = record.sgd = _sgd(spec)
    record.notes += _left_to_the_app(spec)

    # Run it in PyTorch first, so that a bug in the model is not blamed on the export.
    objective.run(objective.state(), *batches[0])
    with naming_the_obstacle():
        traced, layout = trace(objective, blocks, batches[0])
        compiled = program.compile_program(traced)
    record.planned_bytes, record.operators = compiled.planned_bytes, compiled.operators
    record.trained_bytes = sum(objective.state()[name].nbytes for name in layout.gradients)
    record.inputs = [_slot("inputs", batches[0][0]), _slot("targets", batches[0][1])]
    record.outputs = _outputs(traced, layout)
    _check_memory(spec, record)
    try:
        record.check = check.check(compiled, layout, objective, batches, sgd)
    except check.MismatchError as error:
        record.status = "mismatch"
        record.reason = (
            f"ExecuTorch's runtime disagrees with PyTorch. {error} Either one of its kernels is wrong, or "
            "the model depends on Python state, which a program cannot hold. Change the layers near that."
        )
        return
    with replacing(file) as scratch:
        record.file_bytes = scratch.write_bytes(compiled.content)


def _build(spec: Spec, weights: str | None) -> tuple[Objective, Task, Data]:
    if spec.threads:
        torch.set_num_threads(spec.threads)
    plain = {"device": "cpu", "accumulation": 1, "drop_last": False, "workers": 0, "memory_limit": None}
    spec = spec.model_copy(update=plain | {"mixup": 0, "cutmix": 0})  # A program takes plain targets.
    device = devices.select(spec)
    flags = SpeedupFlags(spec, device)
    choice, data = load_task_data(spec, device, flags)
    model, task = build_model_and_task(spec, choice, data, device)
    if weights:
        _load_trial(model, task, TrialFolder(Path(weights).parent), data.classes)
    return Objective(model, task), task, data


def _load_trial(model: nn.Module, task: Task, trial: TrialFolder, classes: list[str]) -> None:
    """Load the trial's weights. Unlike in fine-tuning, every layer and class must match."""
    advice = "Export it with the data and the code that it was trained with."
    if (scored := read_record(trial.confusion_file, Confusion)) and scored.classes != classes:
        raise RequestError(
            f"The trial learned the classes {some_of(scored.classes)}, but the data now has "
            f"{some_of(classes)}. {advice}"
        )
    load_trained(model, trial.checkpoint_file)
    if trial.task_file.exists():
        load_trained(task, trial.task_file)
    elif any(parameter.requires_grad for parameter in task.parameters()):
        warn("The trial did not save the weights of its loss, so those start afresh.")


def _full_batches(data: Data, task: Task, batch: int, wanted: int) -> list[tuple[Tensor, Tensor]]:
    """A program takes one shape, so an epoch's last batch is filled up from the next."""
    loader, parts = data.train, []
    for raw in (raw for epoch in count() for raw in loader.batches(epoch)):
        parts.append(task.split(loader.prepare(raw, torch.contiguous_format)))
        if not all(
            isinstance(x, Tensor) and x.shape[1:] == y.shape[1:]
            for x, y in zip(parts[-1], parts[0], strict=True)
        ):
            raise UnsupportedError(
                "A program takes one tensor of inputs and one of targets, of fixed shapes."
            )
        if sum(len(targets) for _, targets in parts) >= batch * wanted:
            break
    inputs, targets = (torch.cat(column).contiguous().split(batch) for column in zip(*parts, strict=True))
    return [(inputs[number].clone(), targets[number].clone()) for number in range(wanted)]


def _blocks(model: nn.Module, spec: Spec, record: Export) -> list[Block]:
    if spec.activations == "keep":
        return []
    blocks = named_blocks(model, spec.offload.blocks) if spec.offload.blocks else find_blocks(model)
    record.recomputed_blocks = [block.name for block in blocks]
    if not blocks:
        record.notes.append(f"Nothing is recomputed: {spec.model.name} has no blocks of layers.")
    return blocks


def _sgd(spec: Spec) -> Sgd:
    if spec.optimizer.target != _SGD:
        return _DEFAULT_SGD
    given = {key: value for key, value in spec.optimizer.arguments.items() if key in Sgd.model_fields}
    return Sgd(lr=spec.lr, **given)


def _left_to_the_app(spec: Spec) -> list[str]:
    asked = {
        f"optimizer={spec.optimizer.name} (ExecuTorch has only SGD)": spec.optimizer.target != _SGD,
        f"scheduler={spec.scheduler.name}": spec.scheduler.name != "constant",
        f"accumulation={spec.accumulation}": spec.accumulation > 1,
        f"clip={spec.clip}": spec.clip is not None,
        f"decay={spec.decay}": spec.decay != "all",
        f"augment={spec.augment}": spec.augment != "none",
        **{key: key != "augment" for key in spec.augmentations},
    }
    left = [setting for setting, applies in asked.items() if applies]
    return [f"Not in the program, so left to the app: {', '.join(left)}."] if left else []


def _check_memory(spec: Spec, record: Export) -> None:
    assert record.planned_bytes and record.trained_bytes and record.sgd  # noqa: PT018
    planned, limit = record.planned_bytes, spec.memory_limit_bytes
    ways = [f"batch={spec.batch // 2}"] * (spec.batch > 1)
    ways += ["activations=recompute"] * (spec.activations == "keep")
    advice = f"Try {', '.join([*ways, 'model.freeze=true'])}, or a smaller model."
    if limit and planned > limit:
        raise _TooLargeError(
            f"The program plans {format_bytes(planned)}, more than memory_limit={spec.memory_limit}. {advice}"
        )
    if planned > (free := machine.likely_available_memory()):
        raise _TooLargeError(
            f"The program plans {format_bytes(planned)}, and cannot be checked in the {format_bytes(free)} "
            f"that are free here. {advice}"
        )
    if limit and record.sgd.momentum and planned + record.trained_bytes > limit:
        record.notes.append(
            f"With SGD's momentum, training needs {format_bytes(planned + record.trained_bytes)}, "
            f"more than memory_limit={spec.memory_limit}."
        )


def _outputs(traced: torch.export.ExportedProgram, layout: Layout) -> list[Slot]:
    draws = (f"draw {number}" for number in range(layout.draws))
    names = ["loss", "predictions", *map(stored_name, layout.buffers), *draws]
    nodes = traced.graph.output_node().all_input_nodes
    by_name = {node.name: node.meta["val"] for node in nodes}
    specs = traced.graph_signature.output_specs[len(traced.graph_signature.buffers_to_mutate) :]
    return [_slot(name, by_name[spec.arg.name]) for name, spec in zip(names, specs, strict=False)]


def _slot(name: str, tensor: Tensor) -> Slot:
    return Slot(name=name, shape=tuple(tensor.shape), dtype=str(tensor.dtype).removeprefix("torch."))
