"""Running the settings that the search asks for, as trials of an ordinary sweep."""

import math
import time
from typing import Any

from runner.analysis.search_findings import cost
from runner.config.tune_request import TuneRequest
from runner.records.files import write_record
from runner.records.outputs import SweepFolder
from runner.records.result import Result
from runner.records.tuning import Setting, Space, Tuning
from runner.spec import Spec
from runner.sweep.tidying import weights_of
from runner.sweep.trial_runner import TrialRunner
from runner.tune.budget import Allowance, Budget
from runner.tune.evidence import Evidence, Probe
from runner.tune.search import Search

# More steps than a probe can take, so that `stop_after` is what ends it.
_STEPS = 10**6
_PROBE_VAL_SAMPLES = 8
# Where a step is this slow, one is enough to warm up.
_SLOW_STEP_SECONDS = 0.25


class Probing:
    def __init__(self, request: TuneRequest, space: Space, folder: SweepFolder, tuning: Tuning) -> None:
        self._request, self._space, self._folder, self._tuning = request, space, folder, tuning
        self._evidence = Evidence()
        self._stays_busy = False
        # A resumed search asks for the same settings again, and these stored probes answer it.
        self._earlier = {
            (probe.setting, probe.is_confirmation): probe
            for trial in folder.trials()
            if (result := trial.read_result()) and result.status not in ("interrupted", "killed")
            for probe in [self._as_probe(trial.number, result, result.metrics.total_seconds or 0)]
        }

    def search(self, trial_runner: TrialRunner, started: float) -> None:
        for_energy = self._tuning.objective != "speed"
        budget = Budget(self._tuning.time_budget, started, self._evidence, for_energy=for_energy)
        self._tuning.ran_out_of_time = False

        def attempt(setting: Setting, is_confirmation: bool) -> Probe:
            if allowance := budget.allow(setting, is_confirmation, self._request.spec.compile):
                return self._run(trial_runner, setting, is_confirmation, allowance)
            return Probe(setting, "skipped")

        def run(setting: Setting, is_confirmation: bool) -> Probe:
            if earlier := self._earlier.get((setting, is_confirmation)):
                return earlier
            probe = attempt(setting, is_confirmation)
            self._tuning.ran_out_of_time |= probe.status == "skipped"
            if not probe.is_busy or self._stays_busy:
                return probe
            again = attempt(setting, is_confirmation)
            # Where the load lasts, further second tries would only use up the budget.
            self._stays_busy = again.is_busy
            return again if again.fits else probe

        try:
            Search(self._space, self._evidence, run).run()
        finally:
            self._record()

    def _run(
        self, trial_runner: TrialRunner, setting: Setting, is_confirmation: bool, allowance: Allowance
    ) -> Probe:
        trial = self._folder.trial(max(self._folder.numbers(), default=-1) + 1)
        spec = self._spec(setting, is_confirmation, allowance)
        if is_confirmation:
            self._tuning.confirmations.append(trial.number)
        self._record()
        started = time.monotonic()
        try:
            result = trial_runner.run(trial.number, spec)
        finally:
            for weights in weights_of(trial):
                weights.unlink(missing_ok=True)  # They are large, and have learned nothing.
        return self._as_probe(trial.number, result, time.monotonic() - started)

    def _spec(self, setting: Setting, is_confirmation: bool, allowance: Allowance) -> Spec:
        spec, evidence = self._request.spec_of(setting), self._evidence
        scored = _PROBE_VAL_SAMPLES
        if is_confirmation:
            # Evaluation is about three times as fast as training, so this takes half as long.
            scored = max(setting.batch, round(1.5 * evidence.probes[setting].speed * allowance.timed_seconds))
        is_slow = bool(evidence.fitting()) and evidence.step_seconds(setting) > _SLOW_STEP_SECONDS
        changes: dict[str, Any] = {
            # Running under the lowered limit proves the headroom, however the device counts memory.
            "memory_limit": f"{self._tuning.allowed_bytes // 10**6}MB",
            "stop_after": round(allowance.timed_seconds, 2),
            "timeout": min(round(allowance.timeout, 1), spec.timeout or math.inf),
            "steps": _STEPS,
            "eval_every": _STEPS,
            "untimed_steps": 1 if is_slow and not is_confirmation else spec.untimed_steps,
            "dataset": spec.dataset.model_copy(
                update={"val_limit": min(scored, spec.dataset.val_limit or scored)}
            ),
            "verify": spec.verify and is_confirmation,
            "profile": False,
            "repeats": 1,
            "target_accuracy": None,
            "stop_at_target": False,
            "checkpoint_every": None,
        }
        return spec.model_copy(update=changes)

    def _as_probe(self, number: int, result: Result, seconds: float) -> Probe:
        setting = Setting(*(result.config[key] for key in Setting._fields))
        metrics, is_confirmation = result.metrics, number in self._tuning.confirmations
        if result.status != "ok" or not metrics.samples_per_second:
            return Probe(
                setting, "error" if result.status == "ok" else result.status, number, is_confirmation
            )
        objective, results = self._tuning.objective, (trial.read_result() for trial in self._folder.trials())
        if (energy := None if objective == "speed" else cost(result, objective, results)) == math.inf:
            return Probe(setting, "unmeasured", number, is_confirmation)
        memory, step_seconds = metrics.peak_memory_bytes or 0, (metrics.step_ms or 0) / 1000
        if result.applied.rss_limit_bytes and metrics.peak_rss_bytes:
            unused = result.applied.rss_limit_bytes - metrics.peak_rss_bytes
        else:
            unused = self._tuning.allowed_bytes - memory - (metrics.data_bytes or 0)
        steps_seconds = (metrics.steps or 0) * step_seconds
        return Probe(
            setting,
            result.status,
            number,
            is_confirmation,
            speed=metrics.samples_per_second,
            memory=memory,
            room=memory + max(0, unused),
            train_samples=metrics.train_samples or setting.batch,
            overhead_seconds=max(0, seconds - steps_seconds),
            cost=energy,
            is_busy=result.busy,
        )

    def _record(self) -> None:
        tuning, evidence = self._tuning, self._evidence
        winner, largest, refusal = evidence.winner, evidence.largest, evidence.too_large(self._space.batches)
        tuning.front = [probe.number for probe in evidence.front() if probe.number is not None]
        tuning.winner = winner.number if winner else None
        tuning.command = self._request.command(winner.setting) if winner else None
        tuning.largest = largest.number if largest else None
        tuning.too_large = refusal.number if refusal else None
        write_record(self._folder.tuning_file, tuning)
