"""One trial from start to end, inside its own process."""

import signal
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from runner import devices
from runner.backends.base import Backend, backend_class
from runner.common import suspension
from runner.common.text import first_line
from runner.data import fingerprint
from runner.devices import Device, failures, process_memory
from runner.devices.environment import describe_host, imported_versions
from runner.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from runner.errors import STOP_SIGNAL, RequestError, StoppedError, StorageError, TrialWarning, warn
from runner.inference import recording
from runner.records.files import write_record
from runner.records.metrics_log import MetricsLog
from runner.records.outputs import SweepFolder, TrialFolder
from runner.records.profile import LOG_MARK
from runner.records.result import Environment, Metrics, Provenance, Result
from runner.spec import Spec
from runner.tools.profiler.profiler import write_profile
from runner.trial import checkpoint, flop_rate, summary
from runner.trial.hooks import Hooks, TrialView
from runner.trial.inference import InferenceTrial
from runner.trial.loop import Loop
from runner.trial.state import TrainState
from runner.trial.stop_request import StopRequest
from runner.trial.stopwatch import DistributedStopwatch, SharedStopwatch, Stopwatch, Timings, gauges_for
from runner.trial.twin import NO_TWIN, Twin


class Trial:
    def __init__(
        self,
        spec: Spec,
        folder: TrialFolder,
        process_group: ProcessGroup = SINGLE_PROCESS,
        host: Environment | None = None,
        twin: Twin = NO_TWIN,
    ) -> None:
        self.spec, self.folder, self.process_group = spec, folder, process_group
        # "killed" stands until the trial gets far enough to say otherwise.
        self.result = Result(status="killed", config=spec.as_config(), environment=host or describe_host())
        self.twin = twin
        # These two are None until the trial gets that far.
        self.device: Device | None = None
        self.loop: Loop | None = None
        self._started = self._last_saved = suspension.clock()
        # What the processes before this one measured, if the trial was resumed.
        self._earlier = Metrics()
        self._stop, self._is_alone = StopRequest(), True
        self._data: str | None = None
        self._is_continuation = _is_continuation(folder)

    def run(self) -> Result:
        for _ in self.steps():
            pass
        return self.result

    def share_process(self, stop: StopRequest) -> None:
        """Other trials will run between this one's `steps`, and stop when it does."""
        self._stop, self._is_alone = stop, False

    def steps(self) -> Iterator[bool]:
        """Run the trial, with a pause after each step as in `Loop.steps`."""
        result = self.result
        with _collecting_warnings(result), ExitStack() as cleanup:
            try:
                with suspension.watching():
                    if self.spec.mode == "inference":
                        InferenceTrial(self.spec, self._select_device(), self.folder, result).run()
                    else:
                        yield from self._train(self._build_loop(cleanup))
                result.status = "ok"
            except (StoppedError, StorageError) as error:
                result.status, result.reason = "interrupted", str(error)
            except Exception as error:
                traceback.print_exc()
                ending = failures.explain(error, self.spec, self.device, self.process_group.diagnose(error))
                result.status, result.reason = ending
                result.metrics.peak_rss_bytes = process_memory.peak_rss()
                with suppress(Exception):  # What was measured is kept, if the device still answers.
                    self._measure()
        result.metrics.total_seconds = self._seconds()
        result.provenance = Provenance(packages=imported_versions(), data=self._data)
        if self.spec.profile and self.loop and result.status == "ok":
            self._profile(self.loop.backend)
        write_record(self.folder.draft_file, result)

    def _select_device(self) -> Device:
        spec, result, group = self.spec, self.result, self.process_group
        device = self.device = devices.select(
            spec.model_copy(update={"device": group.own_device(spec.device)})
        )
        if not self._is_alone:
            device.take_own_stream()
        device.describe(result.environment)
        result.config["precision"] = device.spec.precision  # What `auto` came to.
        device.known_peak = self.twin.peak()
        result.applied.rss_limit_bytes = device.rss_limit
        write_record(self.folder.draft_file, result)
        return device

    def _build_loop(self, cleanup: ExitStack) -> Loop:
        spec, result, group, device = self.spec, self.result, self.process_group, self._select_device()
        # Read before the backend is built, or it would count as the model's memory.
        saved = group.broadcast(checkpoint.read(self.folder.resume_file))
        log = MetricsLog(self.folder.metrics_file)
        file_checksum = fingerprint.of_file(spec.dataset.path)
        backend = backend_class(spec.framework)(spec, device, group, log.heartbeat)
        cleanup.enter_context(closing(backend))
        result.task, result.monitor = backend.task_choice.name, backend.scoring.monitor
        result.config["dataset"]["size"] = backend.data.facts.get("image_size")
        self._data = f"{backend.data.fingerprint:08x}{file_checksum}"
        if group.is_leader:
            recording.describe(backend.task_choice, backend.data).write(self.folder.preprocessing_file)
        print(
            f"Training {spec.model.name} on {spec.dataset.name} ({result.task}), on {result.environment.chip}"
        )
        write_record(self.folder.draft_file, result)  # MLflow shows the monitor while the trial runs.

        hooks = Hooks(TrialView(spec, backend.model, backend.optimizer, self.folder.path, log))
        if self._is_continuation and not saved:
            raise RequestError("The state to go on from is missing or damaged. Use `rerun`.")
        if saved and (state := checkpoint.restore(saved, backend, hooks, not self._is_continuation)):
            self._note_resumption(Result.model_validate_json(saved["result"]), state.steps)
            del saved
            device.start_peak()  # Loading held the state twice, which is not the training's memory.
        else:
            state = TrainState()
        self.loop = Loop(spec, backend, state, self._stopwatch(state.timings, backend), hooks, log)
        best_weights = self.loop.best_weights
        cleanup.callback(lambda: best_weights.clean_up(is_finished=result.status == "ok"))
        return self.loop

    def _stopwatch(self, timings: Timings, backend: Backend) -> Stopwatch:
        if not self._is_alone:
            return SharedStopwatch(timings, backend.synchronize)
        group = self.process_group
        gauges = gauges_for(timings, backend.device, group, self.twin.may_show_energy(self.spec))
        if group.size > 1:
            return DistributedStopwatch(timings, backend.synchronize, group, gauges)
        return Stopwatch(timings, backend.synchronize, gauges)

    def _train(self, loop: Loop) -> Iterator[bool]:
        result, backend, state = self.result, loop.backend, loop.state
        signals = [STOP_SIGNAL]
        if self.spec.launcher == "slurm" and self.process_group.size == 1:
            signals.append(signal.SIGTERM)  # Slurm ends a job by sending it to each of its processes.
        with self._stop.listening(signals):
            yield from loop.steps(lambda: self._save_if_due(loop), lambda: self._save_final(loop))
        if self.process_group.is_leader:
            self._record_last_weights(loop)
        loop.best_weights.publish()  # After the measuring, so that it adds nothing to the peak memory.
        if not self.process_group.is_leader:
            return
        result.best = summary.best_of(state)
        with _only_warning("FLOP/s could not be measured"):
            flop_rate.measure(result, backend, self.folder, self.twin)
        print(f"Done: {result.metrics.model_dump_json(exclude_none=True)}")

    def _record_last_weights(self, loop: Loop) -> None:
        result, backend, state = self.result, loop.backend, loop.state
        self._measure()
        if state.score and not (backend.task.has_baseline or self.spec.stop_after):
            with _only_warning("The untrained model could not be scored"):
                backend.score_untrained(self.spec, state.score)
        judged = state.best.score if state.best and self.spec.patience else state.score
        result.learned = backend.task.has_learned(judged) if judged else None
        result.stopped_early = loop.stopped_early
        result.warnings += summary.warnings(result, state, backend, self.spec)
        if self._is_continuation and not any(
            event.values.get("lr")
            for event in self.folder.read_history()
            if event.step > result.resumed_at_steps[-1]
        ):
            warn("Its schedule had ended, so the rate stayed at 0. Add scheduler=constant and an lr.")
        backend.save_weights(self.folder)
        if state.score and state.score.sparse_confusion:
            write_record(self.folder.confusion_file, state.score.sparse_confusion)
        with _only_warning("The report's look at the mistakes could not be made"):
            if diagnostics := backend.diagnose():
                write_record(self.folder.diagnostics_file, diagnostics)

    def _note_resumption(self, earlier: Result, steps: int) -> None:
        result = self.result
        print(f"Resuming after step {steps}")
        self._earlier = earlier.metrics
        result.resumed_at_steps = [*earlier.resumed_at_steps, steps]
        result.warnings = list(dict.fromkeys([*earlier.warnings, *result.warnings]))
        if earlier.shared_device and self._is_alone:
            warn("It began side by side with others, so only its steady speed and memory are its own.")
        before, now = (f"{r.environment.chip} ({r.environment.device})" for r in (earlier, result))
        if before != now:
            warn(f"Begun on {before} and resumed on {now}, so its figures mix the two.")

    def _save_if_due(self, loop: Loop) -> None:
        every = self.spec.checkpoint_every
        is_due = bool(every and suspension.clock() - self._last_saved >= every)
        votes = self.process_group.all_gather((self._stop.is_made, is_due))
        must_stop, is_due = map(any, zip(*votes, strict=True))
        if must_stop or is_due:
            self._measure()
            self.result.metrics.total_seconds = self._seconds()
            loop.metrics_log.flush()
            loop.best_weights.secure()
            checkpoint.write(self.folder.resume_file, loop.state, loop.backend, loop.hooks, self.result)
            loop.best_weights.release_earlier()
            self._last_saved = suspension.clock()
            if must_stop:
                raise StoppedError(
                    f"Stopped after step {loop.state.steps:,} of {loop.backend.total_steps:,}."
                )

    def _save_final(self, loop: Loop) -> None:
        if self.spec.state_limit_bytes and not self.spec.stop_after:
            self._measure()
            self.result.metrics.total_seconds = self._seconds()
            with _only_warning("The state for `continue` could not be kept"):
                checkpoint.write_final(self.folder, loop, self.result, self.spec.state_limit_bytes)

    def _seconds(self) -> float:
        return suspension.clock() - self._started + (self._earlier.total_seconds or 0)

    def _measure(self) -> None:
        if self.loop:
            summary.measure(self.result, self.loop.state, self.loop.backend)
        summary.add_earlier(self.result.metrics, self._earlier)
        if self.loop:
            self.loop.stopwatch.report(self.result)

    def _profile(self, backend: Backend) -> None:
        """Last of all, so that it changes nothing that the trial reports."""
        result = self.result
        # The trial stands even if this process does not live to take the warning back.
        result.warnings.append("The profiler did not finish: its process was stopped or crashed.")
        write_record(self.folder.draft_file, result)
        result.warnings.pop()
        print(LOG_MARK)
        try:
            write_profile(self.spec, backend, result.metrics, self.folder)
        except Exception as error:
            traceback.print_exc()
            _, reason = failures.explain(error, self.spec, self.device)
            result.warnings.append(f"The profiler failed. {reason}")


def _is_continuation(trial: TrialFolder) -> bool:
    with suppress(RequestError, OSError):
        origin = SweepFolder(trial.path.parent).read().origin
        return origin is not None and origin.command == "continue"
    return False


@contextmanager
def _only_warning(what: str) -> Iterator[None]:
    """A side measurement must not cost the trial its result."""
    try:
        yield
    except Exception as error:
        warn(f"{what}: {first_line(error)}")


@contextmanager
def _collecting_warnings(result: Result) -> Iterator[None]:
    """Our own warnings go into the result, and everyone's go into the log."""

    def show(message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any) -> None:
        print(f"{filename}:{lineno}: {category.__name__}: {message}", file=sys.stderr)
        sentence = str(message) if category is TrialWarning else summary.wrong_broadcast(str(message))
        if sentence and sentence not in result.warnings:
            result.warnings.append(sentence)

    with warnings.catch_warnings():
        warnings.simplefilter("always", TrialWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        yield
