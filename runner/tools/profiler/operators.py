"""Runs torch.profiler, to list the costliest operators and to write a trace for Perfetto."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from runner.backends.torch.step import Step
from runner.devices.base import MicroBatches
from runner.records.profile import Operator
from runner.tools.profiler.stepping import around_phases

_MAX_LISTED = 20
_MAX_STEPS = 10  # A trace takes megabytes per step.
_LABEL = "runner: "


@dataclass(frozen=True)
class Traced:
    top: list[Operator]
    # Operator calls per step, not counting the loader's or those made by other operators.
    calls: float


def trace_operators(step: Step, batches: Iterator[MicroBatches], steps: int, folder: Path) -> Traced:
    """Profile a few steps, and write trace.json and operators.txt into `folder`."""
    steps = min(steps, _MAX_STEPS)
    activities = [ProfilerActivity.CPU, *step.device.traced_activities()]
    with (
        around_phases(step, lambda phase: record_function(_LABEL + phase)),
        profile(activities=activities, acc_events=True) as profiler,
    ):
        for _ in range(steps):
            with record_function(_LABEL + "fetch"):
                micro_batches = next(batches)
            step(micro_batches)
        step.device.synchronize()
    profiler.export_chrome_trace(str(folder / "trace.json"))

    averages = profiler.key_averages()
    # Kernels have rows of their own, but their time is also in the operator that launched them.
    rows = [row for row in averages if row.device_type == DeviceType.CPU and not row.key.startswith(_LABEL)]
    sees_device = any(row.self_device_time_total for row in rows)
    cost = "self_device_time_total" if sees_device else "self_cpu_time_total"
    (folder / "operators.txt").write_text(averages.table(sort_by=cost, row_limit=100), encoding="utf-8")
    top = [
        Operator(
            name=row.key,
            calls=row.count / steps,
            host_ms=row.self_cpu_time_total / 1000 / steps,
            device_ms=row.self_device_time_total / 1000 / steps if sees_device else None,
        )
        for row in sorted(rows, key=lambda row: -getattr(row, cost))[:_MAX_LISTED]
    ]
    return Traced(top, sum(map(_is_called_by_the_step, profiler.events())) / steps)


def _is_called_by_the_step(event: Any) -> bool:
    caller = event.cpu_parent
    while caller is not None:
        if caller.name.startswith(("aten::", _LABEL + "fetch")):
            return False
        caller = caller.cpu_parent
    return bool(event.name.startswith("aten::"))
