"""Running the trials that a sweeper picks.

A search is resumed by starting its sweeper afresh and answering from the stored trials. With the same seed
and the same answers it picks the same trials again, and then goes on to new ones.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from runner.analysis.searched import cost
from runner.common.redaction import without_secrets
from runner.config.plan import Plan
from runner.config.stored import changed_spec
from runner.config.sweeper import Picks, Sweeper
from runner.errors import RequestError
from runner.records.outputs import SweepFolder, TrialFolder
from runner.records.result import RESUMABLE, Sweep, flatten, spell
from runner.spec import Spec
from runner.spec.trial import CHANGEABLE
from runner.sweep.conclusion import conclude
from runner.sweep.task import Dispatch, TrialTask


class Search:
    def __init__(
        self,
        plan: Plan,
        folder: SweepFolder,
        sweep: Sweep,
        dispatch: Dispatch | None,
        changes: Mapping[str, Any],
    ) -> None:
        """Without `dispatch`, Hydra's launcher runs the trials. `changes` are those given to `resume`."""
        assert sweep.search
        self._plan, self._folder, self._sweep, self._record = plan, folder, sweep, sweep.search
        self._dispatch, self._changes = dispatch, changes

    def run(self, task: TrialTask) -> None:
        Sweeper(self._plan).run(self._folder.path, lambda picks: self._try(task, picks), self._record.trials)
        if all(self._cost(number) == math.inf for number in self._folder.numbers()):
            # It would name a failed trial as the best.
            (self._folder.path / "optimization_results.yaml").unlink(missing_ok=True)

    def _try(self, task: TrialTask, picks: Picks) -> list[float]:
        specs = {}
        for number, overrides in picks.items():
            trial = self._folder.trial(number)
            try:
                spec = self._plan.spec_of(overrides)
            except RequestError as error:
                self._refuse(trial, overrides, str(error))
                continue
            if trial.config_file.exists():
                self._check_same(trial, spec)
            else:
                specs[number] = changed(spec, self._changes)
                trial.write_config(specs[number].as_config())
        if self._dispatch:
            self._dispatch(task, specs)
        else:
            self._plan.launch_picks(self._folder.path, task, {number: picks[number] for number in specs})
        for number in picks:
            result = self._folder.trial(number).read_result()
            if (result is None or result.status in RESUMABLE) and number not in self._record.written_off:
                self._record.written_off.append(number)
                self._folder.write(self._sweep)
        return [math.inf if number in self._record.written_off else self._cost(number) for number in picks]

    def _refuse(self, trial: TrialFolder, overrides: Sequence[str], reason: str) -> None:
        """Values that are each valid may not be so together. That is a row, not the end of the search."""
        if not trial.result_file.exists():
            config = self._plan.unchecked_config(overrides)
            trial.write_config(config)
            conclude(trial, config, ("unsupported", reason))

    def _check_same(self, trial: TrialFolder, spec: Spec) -> None:
        now = flatten(without_secrets(spec.as_config()))
        for key, before in flatten(trial.read_config()).items():
            if now.get(key, before) != before and key not in CHANGEABLE:
                raise RequestError(
                    f"The search cannot go on: trial {trial.number} had {key}={spell(before)}, and would now "
                    f"have {key}={spell(now[key])}. Undo any change to conf/ and recipes/, or search anew."
                )

    def _cost(self, number: int) -> float:
        return cost(self._folder.trial(number).read_result(), self._record.objective)


def changed(spec: Spec, changes: Mapping[str, Any]) -> Spec:
    return changed_spec(spec.as_config(), changes)
