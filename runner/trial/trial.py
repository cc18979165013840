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
from runner.trial import checkpoint, summary
from runner.trial.hooks import Hooks, TrialView
from runner.trial.inference import InferenceTrial
from runner.trial.loop import Loop
from runner.trial.state import TrainState
from runner.trial.stopwatch import DistributedStopwatch, Stopwatch, gauges_for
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
        self._must_stop = False
        self._data: str | None = None
        self._is_continuation = _is_continuation(folder)

    def run(self) -> Result:
        result = self.result
        with _collecting_warnings(result), ExitStack() as cleanup:
            try:
                with suspension.watching():
                    if self.spec.mode == "inference":
                        InferenceTrial(self.spec, self._select_device(), self.folder, result).run()
                    else:
                        self._train(self._build_loop(cleanup))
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
        return result

    def _select_device(self) -> Device:
        spec, result, group = self.spec, self.result, self.process_group
        device = self.device = devices.select(
            spec.model_copy(update={"device": group.own_device(spec.device)})
        )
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
        gauges = gauges_for(state.timings, device, group, self.twin.may_show_energy(spec))
        if group.size > 1:
            stopwatch: Stopwatch = DistributedStopwatch(state.timings, backend.synchronize, group, gauges)
        else:
            stopwatch = Stopwatch(state.timings, backend.synchronize, gauges)
        self.loop = Loop(spec, backend, state, stopwatch, hooks, log)
        best_weights = self.loop.best_weights
        cleanup.callback(lambda: best_weights.clean_up(is_finished=result.status == "ok"))
        return self.loop

    def _train(self, loop: Loop) -> None:
        result, backend, state = self.result, loop.backend, loop.state
        with self._stopping_on_request():
            loop.run(lambda: self._save_if_due(loop), lambda: self._save_final(loop))
        if self.process_group.is_leader:
            self._record_last_weights(loop)
        loop.best_weights.publish()  # After the measuring, so that it adds nothing to the peak memory.
        if not self.process_group.is_leader:
            return
        result.best = summary.best_of(state)
        with _only_warning("FLOP/s could not be measured"):
            self._count_flops(backend)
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
        before, now = (f"{r.environment.chip} ({r.environment.device})" for r in (earlier, result))
        if before != now:
            warn(f"Begun on {before} and resumed on {now}, so its figures mix the two.")

    @contextmanager
    def _stopping_on_request(self) -> Iterator[None]:
        """Outside the loop there is nothing to save, and the signal simply ends the process."""
        requests = [STOP_SIGNAL]
        if self.spec.launcher == "slurm" and self.process_group.size == 1:
            requests.append(signal.SIGTERM)  # Slurm ends a job by sending it to each of its processes.
        before = [signal.signal(number, lambda *_: setattr(self, "_must_stop", True)) for number in requests]
        try:
            yield
        finally:
            for number, handler in zip(requests, before, strict=True):
                signal.signal(number, handler)

    def _save_if_due(self, loop: Loop) -> None:
        every = self.spec.checkpoint_every
        is_due = bool(every and suspension.clock() - self._last_saved >= every)
        votes = self.process_group.all_gather((self._must_stop, is_due))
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
            self.loop.stopwatch.report(self.result)
        summary.add_earlier(self.result.metrics, self._earlier)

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

    def _count_flops(self, backend: Backend) -> None:
        metrics = self.result.metrics
        if metrics.samples_per_second is None:
            return
        if (flops := self.twin.flops_per_sample(backend.data) or backend.flops_per_sample()) is None:
            return
        metrics.flops_per_sample, metrics.flops_per_second = flops, flops * metrics.samples_per_second
        if ceiling := self._earlier_trials_ceiling() or backend.ceiling_flops_per_second():
            metrics.ceiling_flops_per_second = ceiling
            metrics.ceiling_share = flops * metrics.samples_per_second / ceiling

    def _earlier_trials_ceiling(self) -> float | None:
        """Trials of a sweep that ran alike share one ceiling, so that their shares of it can be compared."""

        def conditions(result: Result) -> tuple[object, ...]:
            settings = (result.config.get(key) for key in ("precision", "processes"))
            return result.environment, result.applied.tf32, result.applied.threads, *settings

        with suppress(RequestError):
            earlier = TrialFolder(self.folder.path.with_name(str(self.folder.number - 1))).read_result()
            if earlier and conditions(earlier) == conditions(self.result):
                return earlier.metrics.ceiling_flops_per_second
        return None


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
