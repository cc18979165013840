"""Compiles a traced program to the bytes of a .pte file, and runs those in ExecuTorch's runtime."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

from executorch import exir
from executorch.exir.emit import _emit_program
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.extension import training
from executorch.runtime import Runtime
from torch import Tensor
from torch.export import ExportedProgram

from runner.records.export import Sgd
from runner.tools.export.objective import Tensors
from runner.tools.export.obstacles import explaining_kernels, no_kernel

METHOD = "forward"


@dataclass(frozen=True)
class Program:
    content: bytes
    planned_bytes: int
    operators: list[str]


def compile_program(traced: ExportedProgram) -> Program:
    # The validity check knows no backward operators. The runtime's own list is checked below instead.
    edge = exir.to_edge(traced, compile_config=exir.EdgeCompileConfig(_check_ir_validity=False))
    # The pattern "" matches every name, so all running statistics start from their current values.
    config = exir.ExecutorchBackendConfig(passes=[InitializedMutableBufferPass([""])])
    with _counting_real_outputs(len(traced.graph_signature.buffers_to_mutate)):
        compiled = edge.to_executorch(config)
    plan = next(plan for plan in compiled.executorch_program.execution_plan if plan.name == METHOD)
    operators = sorted(f"{each.name}.{each.overload}".rstrip(".") for each in plan.operators)
    known = Runtime.get().operator_registry.operator_names
    if missing := [name for name in operators if name not in known]:
        raise no_kernel(missing)
    return Program(bytes(compiled.buffer), sum(plan.non_const_buffer_sizes), operators)


@contextmanager
def _counting_real_outputs(buffers: int) -> Iterator[None]:
    """Correct the position of the gradients among the outputs.

    ExecuTorch 1.5.1 records that position before it removes the updated buffers from the outputs.
    """
    original = _emit_program._get_training_metadata

    def corrected(methods: Any) -> dict[str, Any]:
        found = original(methods)
        return {name: value - buffers if isinstance(value, int) else value for name, value in found.items()}

    with mock.patch.object(_emit_program, "_get_training_metadata", corrected):
        yield


class Session:
    """A program being trained as an app would train it."""

    def __init__(self, program: Program, sgd: Sgd) -> None:
        with explaining_kernels():
            self._module = training._load_for_executorch_for_training_from_buffer(program.content)
        self._sgd = sgd
        self._optimizer: Any = None

    def run(self, inputs: Tensor, targets: Tensor) -> tuple[list[Tensor], Tensors]:
        """Run the forward and backward pass, and return the outputs and the gradients."""
        with explaining_kernels():
            return self._module.forward_backward(METHOD, (inputs, targets)), self._module.named_gradients()

    def update(self) -> Tensors:
        """Take an optimizer step, and return the new weights."""
        weights: Tensors = self._module.named_parameters()
        self._optimizer = self._optimizer or training.get_sgd_optimizer(weights, **self._sgd.model_dump())
        self._optimizer.step(self._module.named_gradients())
        return weights
