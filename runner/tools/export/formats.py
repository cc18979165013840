"""Writing a model for inference in each format, and reading it back as its users would."""

import copy
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from runner.errors import JobError
from runner.records.export import Slot

# Takes the model's inputs, and returns its outputs.
Reloaded = Callable[..., Any]


def as_pt2(program: ExportedProgram, file: Path) -> Reloaded:
    torch.export.save(program, file)
    reloaded: Reloaded = torch.export.load(file).module()
    return reloaded


def as_onnx(program: ExportedProgram, file: Path, inputs: list[Slot], outputs: list[Slot]) -> Reloaded:
    import onnxruntime

    input_names, output_names = ([slot.name for slot in slots] for slots in (inputs, outputs))
    converted = torch.onnx.export(program, input_names=input_names, output_names=output_names, verbose=False)
    assert converted
    graph = converted.model.graph
    names = {
        str(size): name
        for value, slot in zip(graph.inputs, inputs, strict=True)
        for size, name in zip(value.shape or (), slot.shape, strict=True)
        if isinstance(name, str)
    }
    for value in (*graph.inputs, *graph.outputs):
        value.shape = value.shape and type(value.shape)([names.get(str(size), size) for size in value.shape])
    converted.save(file)
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])

    def run(*given: Tensor) -> list[Tensor]:
        arrays = {name: leaf.numpy() for name, leaf in zip(input_names, given, strict=True)}
        return list(map(torch.from_numpy, session.run(None, arrays)))

    return run


def as_safetensors(model: nn.Module, file: Path) -> nn.Module:
    """Returns a copy of the model that has only what the file holds."""
    safetensors, weights = importlib.import_module("safetensors.torch"), model.state_dict()
    if others := [name for name, value in weights.items() if not isinstance(value, Tensor)]:
        raise JobError(f"safetensors holds only tensors, and the model's {others[0]} is none. Use pt2.")
    # The format cannot share memory. Tied weights are kept under each name, so load_state_dict finds all.
    copies = {name: value.clone(memory_format=torch.contiguous_format) for name, value in weights.items()}
    safetensors.save_file(copies, file, {"format": "pt"})
    emptied = copy.deepcopy(model)
    for value in emptied.state_dict().values():
        value.zero_()
    emptied.load_state_dict(safetensors.load_file(file))
    return emptied
