"""Apple's GPU, through Metal Performance Shaders. docs/mps.md gives the reason for each choice."""

import os
import platform
import re
import sys
from collections.abc import Callable, Collection
from contextlib import chdir
from pathlib import Path

import torch
from torch import Tensor, nn

from runner.common import machine
from runner.common.text import first_line, format_bytes
from runner.devices.base import Device, Peak
from runner.devices.energy import AppleMeter, EnergyMeter
from runner.devices.environment import cpu_name
from runner.devices.metal_clients import MetalClients
from runner.errors import RequestError, UnsupportedError, warn
from runner.records.result import Status
from runner.spec.device import DeviceSpec

# These make torch choose other kernels, and so change both speed and results.
_KERNEL_VARIABLES = ("PYTORCH_MPS_FAST_MATH", "PYTORCH_MPS_PREFER_METAL")


class Mps(Device):
    kind = "mps"

    def __init__(self, spec: DeviceSpec, index: int) -> None:
        super().__init__(spec, index)
        # torch's own cap lies above the RAM of many Macs, which then swap instead of raising.
        share = int(self.total_memory() * spec.mps.memory_fraction)
        self._cap = min(share, spec.memory_limit_bytes or share)
        torch.mps.set_per_process_memory_fraction(self._cap / self.total_memory())
        self._keeps_peak = torch.__version__ >= "2.13"
        self._baseline = self._sampled = 0
        self._clients = MetalClients()
        # Otherwise torch would report only the first operator that falls back.
        torch.set_warn_always(spec.mps.fallback)
        try:
            ones = torch.ones(2, 2, device=self.torch)
            works = (ones @ ones).sum().item() == 8
        except RuntimeError as error:
            if spec.memory_limit and "MPS backend out of memory" in str(error):
                raise RequestError(
                    f"memory_limit={spec.memory_limit} is less than Metal needs to start. Raise it."
                ) from None
            raise UnsupportedError(
                f"MPS is present but unusable: {first_line(error)} Use device=cpu."
            ) from None
        if not works:
            raise UnsupportedError("MPS is present but gets a 2x2 product wrong. Use device=cpu.")

    @classmethod
    def why_missing(cls, index: int) -> str | None:
        if torch.backends.mps.is_available():
            return None
        if sys.platform != "darwin":
            return f"MPS is Apple's GPU and needs a Mac; this machine runs {platform.system()}."
        if platform.machine() != "arm64":
            if "Apple" in cpu_name():
                return "This Python is an Intel build running under Rosetta. Install an arm64 Python."
            return "MPS needs Apple silicon, and this Mac has an Intel processor."
        if not torch.backends.mps.is_built():
            return "This build of torch has no MPS. Replace it: pip install --force-reinstall torch"
        release = platform.mac_ver()[0]
        if int(release.partition(".")[0] or 0) < 14:
            return f"MPS needs macOS 14 or later, and this is {release}. Update macOS."
        return "Metal offers no usable GPU here, as in many virtual machines."

    @classmethod
    def has_bf16(cls, index: int) -> bool:
        return True

    def chip(self) -> str:
        return machine.reading(torch.backends.mps.get_name)() or cpu_name()

    def gpu_cores(self) -> int | None:
        cores = machine.reading(torch.backends.mps.get_core_count)()
        return cores if cores and cores > 0 else None

    def versions(self) -> dict[str, str]:
        changed = [f"{name}={os.environ[name]}" for name in _KERNEL_VARIABLES if name in os.environ]
        return {"MPS kernels": " ".join(changed) or "default"}

    def total_memory(self) -> int:
        return torch.mps.recommended_max_memory()

    def diagnose(self, error: BaseException) -> tuple[Status, str] | None:
        text = str(error)
        if "MPS backend out of memory" in text:
            if self._cap == self.spec.memory_limit_bytes:
                return self._passed_limit()
            return "oom", f"Out of memory: MPS is capped at {format_bytes(self._cap)} (mps.memory_fraction)."
        if isinstance(error, torch.OutOfMemoryError) or re.search(
            "Insufficient Memory|ErrorOutOfMemory", text
        ):
            return "oom", "Out of memory: Metal ran out below the cap. Close other programs that use the GPU."
        if re.search("Impacting Interactivity|victim of GPU error", text):
            return "killed", (
                "macOS cancelled the GPU's work, as it does when a step holds up the display or another "
                "program's work fails. Try a smaller batch, or let the display sleep."
            )
        if "Invalid buffer size" in text:
            return "oom", "Out of memory: one tensor is larger than Metal's largest buffer."
        if "not currently implemented for the MPS device" in text:
            operator = re.search(r"'([^']+)'", text)
            return "unsupported", (
                f"MPS lacks the operator {operator[1] if operator else 'that this model needs'}. "
                "mps.fallback=true runs it on the CPU, more slowly; or use device=cpu."
            )
        if re.search(r"Adaptive pool MPS.*divisible", text):
            return "unsupported", (
                "In this torch, MPS can pool adaptively only where one size divides the other, and "
                "mps.fallback cannot help. Upgrade to torch 2.16, choose another dataset.size (224 suits "
                "torchvision's models), or use device=cpu."
            )
        if "RNN input dtype" in text and self.dtype != torch.float32 and torch.__version__ < "2.16":
            return "unsupported", (
                "In this torch, recurrent layers refuse the inputs that mixed precision gives them on MPS. "
                "Upgrade to torch 2.16, or use precision=fp32."
            )
        if re.search(r"Could not run .*('Sparse\w*MPS' backend|compressed_tensor)", text):
            return "unsupported", "MPS lacks an operator for sparse tensors. Use dense ones, or device=cpu."
        if "doesn't support float64" in text:
            return "unsupported", "MPS has no float64. Convert the tensor to float32, or use device=cpu."
        return None

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def place(self, model: nn.Module) -> None:
        # Convolution and Adam have both computed wrongly on weights that were not contiguous.
        for parameter in model.parameters():
            parameter.data = parameter.data.contiguous()
        super().place(model)

    def rng_state(self) -> list[Tensor]:
        return [*super().rng_state(), torch.mps.get_rng_state()]

    def set_rng_state(self, state: list[Tensor]) -> None:
        super().set_rng_state(state)
        torch.mps.set_rng_state(state[1])

    def refused_speedups(self) -> dict[str, str]:
        refused = super().refused_speedups()
        if self.dtype == torch.float16 and torch.__version__ < "2.14":
            refused["fused_optimizer"] = (
                "before torch 2.14, on MPS it can ignore fp16's loss scale and apply overflowed steps"
            )
        return refused

    def apply_speedups(self, on: dict[str, bool]) -> None:
        if on["channels_last"] and torch.__version__ < "2.14":
            warn(
                "Before torch 2.14, BatchNorm on MPS can give wrong gradients with channels_last. "
                "Upgrade torch, or check the step with verify=true."
            )

    def has_room_for(self, data_bytes: int) -> bool:
        # Before torch 2.14, index_select can return zeros for rows past 2**31 elements.
        can_index = data_bytes < 2**31 or torch.__version__ >= "2.14"
        return can_index and data_bytes <= self._cap / 4

    def start_peak(self) -> None:
        self._baseline = self._sampled = torch.mps.current_allocated_memory()
        if self._keeps_peak:
            torch.accelerator.reset_peak_memory_stats()

    def sample_peak(self) -> None:
        if not self._keeps_peak:
            self._sampled = max(self._sampled, torch.mps.current_allocated_memory())

    def peak(self) -> Peak:
        if self._keeps_peak:
            peak = torch.accelerator.max_memory_allocated()
            return Peak(peak - self._baseline, "torch.accelerator.max_memory_allocated")
        method = "a lower bound: torch.mps.current_allocated_memory after each forward pass"
        return Peak(self._sampled - self._baseline, method, is_lower_bound=True)

    def memory_now(self) -> dict[str, float]:
        return {
            "allocated_bytes": torch.mps.current_allocated_memory(),
            "driver_bytes": torch.mps.driver_allocated_memory(),
        }

    def release(self) -> bool:
        torch.mps.synchronize()
        torch.mps.empty_cache()
        return self._holds_only_data()

    def energy_meter(self) -> EnergyMeter:
        return AppleMeter(self.chip(), with_gpu=True)

    def share_of_others(self, own: Collection[int]) -> float | None:
        return self._clients.share_of_others(own)

    # Profiling

    def run_native_profilers(self, step: Callable[[], None], folder: Path) -> list[str]:
        asked = self.spec.profiler
        return [
            "On MPS, torch.profiler sees only the host: operators and the trace show the time to queue work, "
            "not to do it. Phases and layers do include the GPU's time.",
            self._emit_signposts(step)
            if asked.signposts
            else "profiler.signposts=true marks each operator for Instruments.",
            self._capture(step, folder)
            if asked.metal_capture
            else "profiler.metal_capture=true writes a step's GPU work for Xcode.",
        ]

    def _emit_signposts(self, step: Callable[[], None]) -> str:
        with torch.mps.profiler.profile(mode="interval", wait_until_completed=False):
            for _ in range(self.spec.profiler.steps):
                step()
            self.synchronize()
        return "Signposts were emitted. Instruments shows them if its Logging template was recording."

    def _capture(self, step: Callable[[], None], folder: Path) -> str:
        if not torch.mps.profiler.is_metal_capture_enabled():  # type: ignore[no-untyped-call, unused-ignore]
            return "Metal refused a capture. It needs Xcode, and MTL_CAPTURE_ENABLED=1 when Python starts."
        # torch puts a number before the name, so the name cannot be a path.
        with chdir(folder), torch.mps.profiler.metal_capture("step"):
            step()
        return "The .gputrace in the profile's folder holds one step. Open it in Xcode."

    def advisable_speedups(self) -> set[str]:
        advisable = super().advisable_speedups() - {"compile"}  # Its Metal backend is a prototype.
        # In older versions, a convolution's backward pass is many times slower in this layout.
        return advisable | {"channels_last"} if torch.__version__ >= "2.16" else advisable

    def memory_budget(self) -> int:
        return min(self._cap, self.total_memory())
