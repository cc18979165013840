"""MLX on the device that a PyTorch trial would use, and its memory there."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from runner.common.text import first_line, format_bytes
from runner.devices import Device
from runner.errors import TrialError, UnsupportedError


def gpu_kind() -> str | None:
    """torch's name for the GPU that MLX sees."""
    return "mps" if mx.metal.is_available() else "cuda" if mx.cuda.is_available() else None


def select(device: Device) -> None:
    # MLX rounds fp32 products to TF32 wherever the GPU can, unless it is told not to.
    os.environ["MLX_ENABLE_TF32"] = str(int(device.tf32))
    index = device.torch.index or 0
    if device.kind == "cpu":
        mx.set_default_device(mx.Device(mx.cpu))
    elif device.kind == gpu_kind():
        mx.set_default_device(mx.Device(mx.gpu, index))
    else:
        install = "Install 'mlx[cuda13]', or use" if device.kind == "cuda" else "Use"
        raise UnsupportedError(
            f"This machine has {device.kind}, but MLX does not see it. {install} device=cpu."
        )


def why_no_compiler() -> str | None:
    """On a CPU, `mx.compile` needs a C++ compiler. A step that failed could not be taken again."""
    try:
        mx.eval(mx.compile(lambda x: mx.exp(x) + x)(mx.ones(2)))
    except RuntimeError as error:
        return f"the compiler failed ({first_line(error)[:200]})"
    return None


class Memory:
    """MLX takes its own limit only as a guideline, so its peak is checked after each step."""

    def __init__(self, device: Device) -> None:
        self._asked = device.spec.memory_limit
        self._limit = device.memory_budget()
        self._is_asked = self._limit == device.spec.memory_limit_bytes
        if self._asked:
            self._before = mx.set_memory_limit(self._limit)  # It does make MLX give its cache back.
        gc.collect()  # Arrays that are freed later would lower the peak.
        mx.synchronize()
        self._baseline = mx.get_active_memory()
        mx.reset_peak_memory()

    def peak(self) -> int:
        return max(mx.get_peak_memory(), mx.get_active_memory()) - self._baseline

    def now(self) -> int:
        return mx.get_active_memory() - self._baseline

    @contextmanager
    def limited(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if "malloc]" not in str(error):
                raise
            raise TrialError("oom", f"Out of memory: {first_line(error).rstrip('.')}.") from error
        self.check()

    def check(self) -> None:
        if self.peak() > self._limit:
            limit = (
                f"memory_limit={self._asked}"
                if self._is_asked
                else f"the device's {format_bytes(self._limit)}"
            )
            raise TrialError("oom", f"Out of memory: the trial passed {limit}.")

    def close(self) -> None:
        if self._asked:
            mx.set_memory_limit(self._before)
        mx.clear_cache()
