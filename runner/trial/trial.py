"""One trial from start to end, inside its own process."""

import signal
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from runner import devices
from runner.backends.torch import flops
from runner.backends.torch.build import Setup, set_up
from runner.backends.torch.process_group import SINGLE_PROCESS, ProcessGroup
from runner.common.text import first_line
from runner.devices import Device, process_memory
from runner.devices.environment import describe_host
from runner.errors import STOP_SIGNAL, RequestError, StoppedError, StorageError, TrialWarning, warn
from runner.records.outputs import TrialFolder, replacing, write_record
from runner.records.profile import LOG_MARK
from runner.records.result import Metrics, Result
from runner.spec import Spec
from runner.tools.profiler.profiler import write_profile
from runner.trial import checkpoint, failures, summary
from runner.trial.loop import Loop
from runner.trial.metrics_log import MetricsLog


class Trial:
    def __init__(self, spec: Spec, folder: TrialFolder, process_group: ProcessGroup = SINGLE_PROCESS) -> None:
        self.spec, self.folder, self.process_group = spec, folder, process_group
        # "killed" stands until the trial gets far enough to say otherwise.
        self.result = Result(status="killed", config=spec.as_config(), environment=describe_host())
        self.device: Device | None = None
        self.loop: Loop | None = None
        self._started = self._saved = time.perf_counter()
        # What the processes before this one measured, if the trial was resumed.
        self._earlier = Metrics()
        self._must_stop = False

    def run(self) -> Result:
        with _collecting_warnings(self.result):
            try:
                self._train()
                self.result.status = "ok"
            except (StoppedError, StorageError) as error:
                self.result.status, self.result.reason = "interrupted", str(error)
            except Exception as error:
                traceback.print_exc()
                ending = self.process_group.diagnose(error) or failures.explain(error, self.spec, self.device)
                self.result.status, self.result.reason = ending
                # What was measured before the failure is kept, if the device still answers.
                with suppress(RuntimeError):
                    self._measure()
        self.result.metrics.total_seconds = self._seconds()
        if self.spec.profile and self.loop and self.result.status == "ok":
            self._profile(self.loop.setup)
        write_record(self.folder.draft_file, self.result)
        return self.result

    def _train(self) -> None:
        spec, result = self.spec, self.result
        device = self.device = devices.select(self.process_group.place(spec))
        environment = result.environment
        device.describe(environment)
        result.applied.rss_limit_bytes = device.rss_limit
        write_record(self.folder.draft_file, result)

        # First, or it would count as the model's memory.
        state = self.process_group.of_leader(checkpoint.read(self.folder.resume_file))
        setup = set_up(spec, device, self.process_group)
        result.config["dataset"]["size"] = setup.data.facts.get("image_size")
        shape = "x".join(map(str, setup.data.input_shape))
        print(f"Training {spec.model.name} on {spec.dataset.name} at {shape}, on {environment.chip}")
        stopwatch = self.process_group.stopwatch(device)
        loop = self.loop = Loop(spec, setup, MetricsLog(self.folder.metrics_file), stopwatch)
        if state and checkpoint.restore(loop, state):
            self._carry_on(Result.model_validate_json(state["result"]), loop.steps)
        del state
        if result.resumed_at_steps:
            device.start_peak()  # Loading held the state twice, which is not the training's memory.
        with self._stopping_on_request():
            loop.run(lambda: self._save_if_due(loop))
        if not self.process_group.leads:
            return

        self._measure()
        result.learned = summary.learned(loop)
        result.warnings += summary.doubts(loop)
        self._save_weights(setup)
        if loop.score and loop.score.confusion is not None:
            write_record(
                self.folder.confusion_file, summary.confusion(loop.score.confusion, setup.data.classes)
            )
        self._count_flops(setup)
        print(f"Done: {result.metrics.model_dump_json(exclude_none=True)}")

    def _carry_on(self, earlier: Result, steps: int) -> None:
        result = self.result
        print(f"Resuming after step {steps}")
        self._earlier = earlier.metrics
        result.resumed_at_steps = [*earlier.resumed_at_steps, steps]
        result.warnings = list(dict.fromkeys([*earlier.warnings, *result.warnings]))
        before, now = (f"{r.environment.chip} ({r.environment.device})" for r in (earlier, result))
        if before != now:
            warn(f"Begun on {before} and resumed on {now}, so its figures mix the two.")

    @contextmanager
    def _stopping_on_request(self) -> Iterator[None]:
        """Outside the loop there is nothing to save, and the signal simply ends the process."""
        # Slurm ends a job by sending SIGTERM to each of its processes.
        requests = [
            STOP_SIGNAL,
            *[signal.SIGTERM] * (self.spec.launcher == "slurm" and self.process_group.size == 1),
        ]
        before = [signal.signal(number, lambda *_: setattr(self, "_must_stop", True)) for number in requests]
        try:
            yield
        finally:
            for number, handler in zip(requests, before, strict=True):
                signal.signal(number, handler)

    def _save_if_due(self, loop: Loop) -> None:
        every = self.spec.checkpoint_every
        is_due = bool(every and time.perf_counter() - self._saved >= every)
        must_stop, is_due = map(any, zip(*self.process_group.gather((self._must_stop, is_due)), strict=True))
        if must_stop or is_due:
            self._measure()
            self.result.metrics.total_seconds = self._seconds()
            loop.metrics_log.flush()
            checkpoint.write(self.folder.resume_file, loop, self.result)
            self._saved = time.perf_counter()
            if must_stop:
                raise StoppedError(f"Stopped after step {loop.steps:,} of {loop.setup.total_steps:,}.")

    def _seconds(self) -> float:
        return time.perf_counter() - self._started + (self._earlier.total_seconds or 0)

    def _measure(self) -> None:
        result = self.result
        if self.loop:
            peak = self.loop.setup.device.peak()
            result.applied, result.metrics = summary.applied(self.loop), summary.metrics(self.loop)
            result.metrics.peak_memory_bytes = peak.bytes
            result.memory_method, result.memory_is_lower_bound = peak.method, peak.is_lower_bound
        result.metrics.peak_rss_bytes = process_memory.peak_rss()
        checkpoint.add_earlier(result.metrics, self._earlier)

    def _save_weights(self, setup: Setup) -> None:
        # On the CPU and contiguous, so that the file loads on any machine.
        weights = {
            name: value.cpu().contiguous() if isinstance(value, torch.Tensor) else value
            for name, value in setup.model.state_dict().items()
        }
        with replacing(self.folder.checkpoint_file) as scratch, scratch.open("wb") as file:
            torch.save(weights, file)

    def _profile(self, setup: Setup) -> None:
        """Last of all, so that it changes nothing that the trial reports."""
        result = self.result
        # The trial stands even if this process does not live to take the warning back.
        result.warnings.append("The profiler did not finish: its process was stopped or crashed.")
        write_record(self.folder.draft_file, result)
        result.warnings.pop()
        print(LOG_MARK)
        try:
            write_profile(self.spec, setup, result.metrics, self.folder)
        except Exception as error:
            traceback.print_exc()
            result.warnings.append(
                f"The profiler failed. {failures.explain(error, self.spec, self.device)[1]}"
            )

    def _count_flops(self, setup: Setup) -> None:
        metrics = self.result.metrics
        if metrics.samples_per_second is None:
            return
        process_memory.release_free_memory()  # What follows must fit in memory_limit too.
        step = setup.engine.step

        def forward_backward(samples: int) -> int:
            batch = tuple(step.device.receive(tensor[:samples]) for tensor in next(step.loader.batches(0)))
            inputs, targets = step.loader.prepare(batch, step.layout)
            step.forward(inputs, targets).backward()
            return len(targets)

        try:
            with setup.activations.counting():
                metrics.flops_per_sample = flops.flops_per_sample(
                    step.model, forward_backward, self.spec.batch
                )
            metrics.flops_per_second = metrics.flops_per_sample * metrics.samples_per_second
            metrics.ceiling_flops_per_second = self._ceiling(setup.device) or None
        except RuntimeError as error:
            self.result.warnings.append(f"FLOP/s could not be measured: {first_line(error)}")
            return
        if metrics.ceiling_flops_per_second:
            metrics.ceiling_share = metrics.flops_per_second / metrics.ceiling_flops_per_second

    def _ceiling(self, device: Device) -> float:
        """Taken from the trial before where that ran alike, so that a sweep's shares can be compared."""

        def conditions(result: Result) -> tuple[object, ...]:
            settings = (result.config.get(key) for key in ("precision", "processes"))
            return result.environment, result.applied.tf32, result.applied.threads, *settings

        before = TrialFolder(self.folder.path.with_name(str(self.folder.number - 1)))
        earlier = None
        with suppress(RequestError):
            earlier = before.read_result()
        known = earlier.metrics if earlier and conditions(earlier) == conditions(self.result) else Metrics()
        return known.ceiling_flops_per_second or flops.matmul_ceiling(device) * self.process_group.size


@contextmanager
def _collecting_warnings(result: Result) -> Iterator[None]:
    """Our own warnings go into the result; everyone's go into the log."""

    def show(message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any) -> None:
        print(f"{filename}:{lineno}: {category.__name__}: {message}", file=sys.stderr)
        if category is TrialWarning and str(message) not in result.warnings:
            result.warnings.append(str(message))

    with warnings.catch_warnings():
        warnings.simplefilter("always", TrialWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        yield
