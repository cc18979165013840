"""Ranks rows by their `monitor` score on the validation set, and finds a sweep's best trial."""

import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from runner.analysis.comparison import Comparison, Row, compare
from runner.analysis.stored import Trial, read_sweep
from runner.analysis.twins import score_kind
from runner.common.text import format_command
from runner.errors import RequestError
from runner.records.outputs import OUTPUTS, SweepFolder, TrialFolder
from runner.records.result import Monitor


@dataclass(frozen=True)
class Ranking:
    """Rows whose scores can be compared, the best first."""

    monitor: Monitor
    rows: list[Row]

    @property
    def winner(self) -> Row:
        return self.rows[0]

    @property
    def best_trial(self) -> Trial:
        """The winner's best trial. The mean picks the winner, since one seed or fold may just be lucky."""
        name = f"val_{self.monitor.name}"
        scores = {t.number: value for t in self.winner.ok_trials if (value := t.metric(name)) is not None}
        number = (max if self.monitor.higher_is_better else min)(scores, key=scores.__getitem__)
        return next(trial for trial in self.winner.trials if trial.number == number)

    @property
    def caveat(self) -> str | None:
        """Why the winner won only for want of a better row."""
        if self.winner.learned is False:
            return "it learned nothing"
        if not self.winner.is_whole:
            return f"only {self.winner.ok_draws} of its {self.winner.planned_draws} runs finished"
        return None


def rankings(comparison: Comparison) -> list[Ranking]:
    """One ranking for each task, score and dataset. The trials of `tune` and `doctor` are too short."""
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in comparison.rows:
        if row.score and not row.failed_check and not (row.sweep.tuning or row.sweep.is_machine_report):
            groups[score_kind(row)].append(row)
    return list(map(_ranking, groups.values()))


def _ranking(rows: list[Row]) -> Ranking:
    monitor = rows[0].monitor
    assert monitor
    sign = -1 if monitor.higher_is_better else 1
    rows = [row for row in rows if row.learned is not False] or rows
    # The mean of the seeds that survived flatters a setting that sometimes fails.
    rows = [row for row in rows if row.is_whole] or rows
    return Ranking(monitor, sorted(rows, key=lambda row: sign * row.score.mean if row.score else 0))


def stored_rankings(folder: SweepFolder) -> tuple[Comparison, list[Ranking]]:
    """Raises a `RequestError` if the sweep has nothing to rank."""
    comparison = compare([read_sweep(folder, with_curves=False)])
    if found := rankings(comparison):
        return comparison, found
    if comparison.tuning:
        why = "is a search of `tune`, which trains no model"
    elif any(row.mode == "inference" for row in comparison.rows):
        why = f"timed inference, so it has no best trial. Name one, as in {folder.argument}/0"
    else:
        why = "has no setting that finished with a score"
    raise RequestError(
        f"{folder.argument} {why}. See it with: {format_command(['compare', folder.argument])}"
    )


def find_trial(name: str | os.PathLike[str]) -> TrialFolder:
    """The trial that a command's TRIAL names: a trial's folder, or a sweep's folder or name for its best."""
    for path in (Path(name), OUTPUTS / name):
        trial = TrialFolder(path)
        # A trial that still runs has no result, and a config.yaml alone could be any folder's.
        if any(map(os.path.isfile, (trial.result_file, trial.metrics_file))):
            return TrialFolder(path.resolve())
    folder = SweepFolder.find(os.fspath(name))
    best = [ranking.best_trial.folder for ranking in stored_rankings(folder)[1]]
    if len(best) > 1:
        paths = ", ".join(os.path.relpath(trial.path) for trial in best)
        raise RequestError(
            f"The trials of {folder.argument} differ in their task, score or data, so none is the best. "
            f"Give the folder of one. The best of each kind are {paths}."
        )
    return best[0]
