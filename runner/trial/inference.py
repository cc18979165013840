"""A trial with `mode=inference`: it times the model's forward pass, and trains nothing."""

import math
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner import devices
from runner.backends.base import chosen_threads
from runner.backends.torch.building import build_model_and_task, keep_float64
from runner.backends.torch.forward import SPEEDUPS, Forward
from runner.common import machine, own_code
from runner.common.text import first_line, some_of
from runner.data.loaded import Data
from runner.devices import Device, process_memory
from runner.devices.speedups import SpeedupFlags
from runner.devices.torch_private import compile_cache_hit, tree_leaves, tree_map
from runner.errors import TrialWarning, UnsupportedError, warn
from runner.inference.deviation import measure_deviation
from runner.inference.restoring import in_project, restore
from runner.records.inference import ChosenTrial
from runner.records.metrics_log import MetricsLog
from runner.records.outputs import TrialFolder
from runner.records.result import Result
from runner.records.scores import judged_weights
from runner.spec import Spec
from runner.tasks.building import load_task_data
from runner.trial.latency import CALLS_NEEDED, LatencyTimer
from runner.trial.stopwatch import Stopwatch, Timings, gauges_for
from runner.trial.summary import describe_data, gauge_warnings

# Where batches vary in shape, the calls take this many in turn.
_VARYING_BATCHES = 8
_COMPARED_SAMPLES = 256


class InferenceTrial:
    def __init__(self, spec: Spec, device: Device, folder: TrialFolder, result: Result) -> None:
        self._device, self._folder, self._result = device, folder, result
        self._log = MetricsLog(folder.metrics_file)
        if threads := chosen_threads(spec.threads, spec.parallel):
            torch.set_num_threads(threads)
        # A few batches are read, once. Workers would only compete with the timed calls.
        self._spec = spec.model_copy(update={"workers": 0})
        self._data, self._forward = self._build(self._spec)

    def _build(self, spec: Spec) -> tuple[Data, Forward]:
        device, result, flags, source = self._device, self._result, SpeedupFlags(spec, self._device), None
        if spec.trial:
            folder = TrialFolder(Path(spec.trial).resolve())
            source = ChosenTrial(path=folder.path, spec=spec, weights=judged_weights(folder))
        # The data's warnings are about training on it.
        with (
            in_project(source) if source else nullcontext(),
            warnings.catch_warnings(action="ignore", category=TrialWarning),
        ):
            choice, data = load_task_data(spec, device, flags)
        if source:
            restored = restore(source, may_halve=False)
            model, task = restored.model, restored.task
            trained, now = (own_code.checksums(each.code_dir) for each in (source.folder, self._folder))
            if changed := [name for name in trained if now.get(name, trained[name]) != trained[name]]:
                warn(f"It ran today's {some_of(changed)}, which has changed since the weights were trained.")
        else:
            model, task = build_model_and_task(spec, choice, data, device)
            device.place(model)
        keep_float64(model, data, device.spec.precision)
        result.task, result.config["dataset"]["size"] = choice.name, data.facts.get("image_size")
        result.applied = describe_data(data, choice, device)
        print(
            f"Timing {spec.model.name} on {spec.dataset.name} ({result.task}), on {result.environment.chip}"
        )
        return data, Forward(model, task, data, device, flags)

    @torch.no_grad()
    def run(self) -> None:
        spec, device, forward = self._spec, self._device, self._forward
        batches = list(islice(self._inputs(), 1 if self._data.val.has_fixed_shapes else _VARYING_BATCHES))
        device.start_peak()
        forward.first_call(batches[0])
        for number, inputs in enumerate(batches):  # No shape's first call is timed.
            batches[number] = inputs = forward.laid_out(inputs)
            forward(inputs)
            device.sample_peak()
            self._log.heartbeat()
        timings = Timings()
        stopwatch = Stopwatch(timings, device.synchronize, gauges_for(timings, device))
        timer = LatencyTimer(spec, stopwatch, device.synchronize, self._log)
        timer.run(
            lambda number: forward(batches[number % len(batches)]), spec.batch, lambda: self._watch(timer)
        )
        self._report(timer, len(batches))
        try:
            count = math.ceil(_COMPARED_SAMPLES / spec.batch)
            measure_deviation(
                forward, lambda: islice(self._inputs(), count), self._fp32_device, self._result.metrics
            )
        except Exception as error:  # fp32 may not fit where half precision does.
            warn(f"The outputs could not be compared with fp32's: {first_line(error)}")

    def _inputs(self) -> Iterator[Any]:
        """Whole batches of the validation set, on the device."""
        loader, batch = self._data.val, self._spec.batch
        for number, rows in enumerate(loader.batches(0)):
            samples = len(rows[0])
            if samples == batch or number == 0:
                prepared = loader.prepare(self._device.receive_batch(rows), torch.contiguous_format)
                inputs, _ = self._forward.task.split(prepared)
                self._log.heartbeat()
                yield inputs if samples == batch else _repeated(inputs, samples, batch)

    def _fp32_device(self) -> Device:
        return devices.select(self._spec.model_copy(update={"precision": "fp32", "tf32": False}))

    def _watch(self, timer: LatencyTimer) -> None:
        memory = {
            "rss_bytes": process_memory.rss(),
            **self._device.memory_now(),
            "swap_bytes": machine.swap_used(),
        }
        self._log.add("memory", len(timer.latencies), memory)
        self._device.check_limit()

    def _report(self, timer: LatencyTimer, batches: int) -> None:
        result, forward, flags = self._result, self._forward, self._forward.flags
        applied, metrics = result.applied, result.metrics
        timer.report(metrics)
        timer.stopwatch.report(result)
        result.warnings += gauge_warnings(result, self._spec)
        samples, counted = map(sum, zip(*map(self._data.val.count, range(batches)), strict=True))
        if (tokens := forward.task.tokens_per_sample or counted / samples) and metrics.samples_per_second:
            metrics.tokens_per_second = tokens * metrics.samples_per_second
        if (calls := len(timer.latencies)) < CALLS_NEEDED[99]:
            lacking = ", ".join(f"p{percent}" for percent, needed in CALLS_NEEDED.items() if calls < needed)
            warn(
                f"{calls} calls are too few for {lacking}. For all percentiles, use steps={CALLS_NEEDED[99]}."
            )
        metrics.compile_seconds, metrics.data_bytes = forward.compile_seconds, self._data.resident_bytes
        metrics.peak_rss_bytes = process_memory.peak_rss()
        if peak := self._device.peak():
            # The peak was started after loading, which holds the weights twice.
            tensors = (*forward.model.parameters(), *forward.model.buffers())
            metrics.peak_memory_bytes = peak.bytes + sum(x.numel() * x.element_size() for x in tensors)
            result.memory_method = f"the weights, plus {peak.method.replace('the model', 'the first call')}"
            result.memory_is_lower_bound = peak.is_lower_bound
        applied.parameters = sum(parameter.numel() for parameter in forward.model.parameters())
        applied.threads, applied.rss_limit_bytes = torch.get_num_threads(), self._device.rss_limit
        applied.speedups = {name: flags[name] for name in SPEEDUPS}
        applied.speedups_left_out = {name: why for name, why in flags.left_out.items() if name in SPEEDUPS}
        applied.compile_cache_hit = compile_cache_hit() if flags["compile"] else None


def _repeated(inputs: Any, samples: int, batch: int) -> Any:
    """Fill a batch that is larger than the validation set."""
    if not all(isinstance(leaf, Tensor) and leaf.shape[:1] == (samples,) for leaf in tree_leaves(inputs)):
        raise UnsupportedError(
            f"The validation set has {samples} samples, and its inputs cannot be repeated to fill "
            f"batch={batch}. Lower batch."
        )
    return tree_map(lambda leaf: leaf[torch.arange(batch, device=leaf.device) % samples], inputs)
