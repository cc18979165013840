"""Running a model as `mode=inference` times it: without gradients, and with the speed-ups that work."""

import time
from typing import Any

import torch
from torch import Tensor, nn

from runner.backends.torch.building import choose_layout
from runner.common.text import first_line
from runner.data.loaded import Data
from runner.devices import Device
from runner.devices.base import MicroBatches
from runner.devices.speedups import SpeedupFlags
from runner.devices.torch_private import is_compiler_error, tree_map
from runner.errors import RequestError, UnsupportedError
from runner.tasks import Task

# The other speed-ups are for loading data, or for the optimizer.
SPEEDUPS = (
    "channels_last",
    "cuda_graph",
    "cudnn_benchmark",
    "keep_freed_memory",
    "flush_denormals",
    "compile",
)


class Forward:
    def __init__(self, model: nn.Module, task: Task, data: Data, device: Device, flags: SpeedupFlags) -> None:
        self.model, self.task, self.device, self.flags = model.eval(), task.eval(), device, flags
        self.compile_seconds: float | None = None
        self.layout = choose_layout(model, data, flags)
        if not data.val.has_fixed_shapes:
            flags.leave_out("cuda_graph", "the batches vary in shape")
            flags.leave_out("cudnn_benchmark", "the batches vary in shape")
        if not (task.supports_cuda_graphs or flags.asked["cuda_graph"]):
            flags.leave_out("cuda_graph", "a graph would freeze any Python state of your task")
        device.apply_speedups(flags.on)
        self._replayer = device.replayer(self._give_up_graphs) if flags["cuda_graph"] else None
        dynamic = False if data.val.has_fixed_shapes else None
        self._run = torch.compile(self._eager, dynamic=dynamic) if flags["compile"] else self._eager

    def __call__(self, inputs: Any) -> None:
        """Queue one call. A CUDA graph first copies the inputs to its own, as it must for any request."""
        if self._replayer:
            self._replayer.run("forward", self._work, [(inputs,)])
        else:
            self._run(inputs)

    def outputs(self, inputs: Any) -> Any:
        return self._run(inputs)

    def first_call(self, inputs: Any) -> None:
        """If it fails, try again without the speed-up that may be to blame."""
        while True:
            started = time.perf_counter()
            try:
                with self.device.first_run():
                    self._run(self.laid_out(inputs))
                    self.device.synchronize()
                break
            except (RequestError, UnsupportedError, MemoryError):
                raise
            except Exception as error:
                if self.flags["compile"] and is_compiler_error(error):
                    self.flags.leave_out("compile", f"the compiler failed ({first_line(error)})")
                    self._run = self._eager
                elif self.flags["channels_last"] and not self.device.diagnose(error):
                    self.flags.leave_out("channels_last", f"the model failed with it ({first_line(error)})")
                    self._make_contiguous()
                else:
                    raise
        if self.flags["compile"]:
            self.compile_seconds = time.perf_counter() - started
            self.device.after_compiling()

    def laid_out(self, inputs: Any) -> Any:
        """A copy of the inputs, with images in the model's layout."""

        def copy(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            return leaf.clone(memory_format=self.layout if leaf.ndim == 4 else torch.preserve_format)

        return tree_map(copy, inputs)

    def become_reference(self, fp32_device: Device) -> None:
        """From now on, compute as plain PyTorch does in fp32."""
        if self._replayer:
            self._replayer.forget()
        self.device, self._replayer, self._run = fp32_device, None, self._eager
        self._make_contiguous()

    def _eager(self, inputs: Any) -> Any:
        with self.device.autocast():
            return self.task.infer(self.model, inputs)

    def _work(self, micro_batches: MicroBatches) -> None:
        self._run(micro_batches[0][0])

    def _make_contiguous(self) -> None:
        if self.layout == torch.channels_last:
            self.layout = torch.contiguous_format
            for tensor in (*self.model.parameters(), *self.model.buffers()):
                if tensor.ndim == 4:
                    tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)

    def _give_up_graphs(self, reason: str) -> None:
        self.flags.leave_out("cuda_graph", reason)
        self._replayer = None
