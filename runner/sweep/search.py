"""Running the trials that a sweeper picks.

A search is resumed by starting its sweeper again and replaying the stored results. With the same seed
and the same results it picks the same trials again, and then goes on to new ones.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from runner.analysis.search_findings import cost
from runner.common.redaction import without_secrets
from runner.config.multirun import Multirun
from runner.config.plan import PlannedTrial, by_fold
from runner.config.stored import changed_spec
from runner.config.sweeper import Picks, Rounds, Sweeper
from runner.errors import RequestError
from runner.records.files import read_record, write_record
from runner.records.outputs import SweepFolder, TrialFolder
from runner.records.result import RESUMABLE, Sweep, flatten, spell
from runner.spec import Spec
from runner.spec.trial import CHANGEABLE
from runner.sweep.conclusion import conclude
from runner.sweep.launchers import Launcher


class Search:
    def __init__(
        self,
        multirun: Multirun,
        folder: SweepFolder,
        sweep: Sweep,
        launcher: Launcher,
        changes: Mapping[str, Any],
    ) -> None:
        """`changes` are the settings that `resume` was given."""
        assert sweep.search
        self._multirun, self._plan, self._sweeper = multirun, multirun.plan, Sweeper(multirun.plan)
        self._folder, self._sweep, self._record = folder, sweep, sweep.search
        self._launcher, self._changes = launcher, changes

    def run(self, warn: Callable[[str], None]) -> None:
        rounds = self._rounds()
        if warning := self._sweeper.why_mostly_random(rounds, self._record.trials):
            warn(warning)
        self._sweeper.run(self._multirun, rounds, self._record.trials, self._run_round)
        size = self._plan.trials_per_pick
        firsts = [number for number in self._folder.numbers() if number % size == 0]
        if all(math.inf in map(self._cost, range(first, first + size)) for first in firsts):
            # Optuna's summary would name a failed trial as the best.
            (self._folder.path / "optimization_results.yaml").unlink(missing_ok=True)

    def _rounds(self) -> Rounds:
        file = self._folder.path / "search.json"
        if not self._folder.numbers():
            write_record(file, self._sweeper.fitted_rounds())
        # A search from an earlier release has no such file.
        return read_record(file, Rounds) or self._sweeper.plain_rounds()

    def _run_round(self, picks: Picks) -> list[float]:
        """With folds, a pick has a trial for each, and its cost is their mean."""
        size = self._plan.trials_per_pick
        numbers = {pick: range(pick * size, (pick + 1) * size) for pick in picks}
        self._launcher.launch(
            [new for pick in picks for new in self._new_trials(numbers[pick][0], picks[pick])]
        )
        return [fmean(map(self._reported_cost, numbers[pick])) for pick in picks]

    def _new_trials(self, first: int, overrides: Sequence[str]) -> Iterator[PlannedTrial]:
        try:
            runs = by_fold(self._plan.spec_of(overrides), overrides)
        except RequestError as error:
            self._refuse(self._folder.trial(first), overrides, str(error))
            return
        for number, (spec, own_overrides) in enumerate(runs, first):
            trial = self._folder.trial(number)
            if trial.config_file.exists():
                self._check_same(trial, spec)
            else:
                changed = with_changes(spec, self._changes)
                trial.write_config(changed.as_config())
                yield PlannedTrial(number, changed, own_overrides)

    def _reported_cost(self, number: int) -> float:
        """The sampler must get the same answer at each replay, even once `resume` has finished the trial."""
        result = self._folder.trial(number).read_result()
        if (result is None or result.status in RESUMABLE) and number not in self._record.written_off:
            self._record.written_off.append(number)
            self._folder.write(self._sweep)
        return math.inf if number in self._record.written_off else self._cost(number)

    def _refuse(self, trial: TrialFolder, overrides: Sequence[str], reason: str) -> None:
        """Values that are valid alone can clash. The trial is then `unsupported`, and the search goes on."""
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
        earlier = (self._folder.trial(other).read_result() for other in range(number))
        return cost(self._folder.trial(number).read_result(), self._record.objective, earlier)


def with_changes(spec: Spec, changes: Mapping[str, Any]) -> Spec:
    return changed_spec(spec.as_config(), changes)
