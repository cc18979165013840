"""Pairs each row of a later sweep with the row of the first sweep that has the same settings."""

from collections.abc import Sequence
from pathlib import PurePath

from runner.analysis.row import Row

# Seeds are samples of one setting, and an experiment is only a name for other settings.
_NOT_SETTINGS = ("seed", "experiment")
_PATH_KEY = "dataset.path"
# A score says nothing about a model that was scored on other data.
_DATA_KEYS = ("dataset", "dataset.repo", "dataset.target", "dataset.label_column")


def find_twins(before: Sequence[Row], after: Sequence[Row], keys: Sequence[str]) -> dict[Row, Row]:
    """For each row of `after` that has one, its twin in `before`. `keys` are those that differ anywhere."""
    keys = [key for key in keys if key not in _NOT_SETTINGS and key != _PATH_KEY]
    keys = [key for key in keys if "." in key or all(key in rows[0].settings for rows in (before, after))]
    by_setting: dict[str, list[Row]] = {}
    for row in before:
        by_setting.setdefault(_setting(row, keys), []).append(row)
    twins = {}
    for row in after:
        # On another machine the same data lies in another folder, so a unique name is enough.
        alike = by_setting.get(_setting(row, keys), [])
        exact = [other for other in alike if other.value(_PATH_KEY) == row.value(_PATH_KEY)]
        named = [other for other in alike if data_name(other) == data_name(row)]
        if exact or len(named) == 1:
            twins[row] = (exact or named)[0]
    return twins


def changed_throughout(before: Sequence[Row], after: Sequence[Row], keys: Sequence[str]) -> list[str]:
    """The keys that have one value in all of `before`, and another in all of `after`."""

    def is_changed(key: str) -> bool:
        old, new = ({row.value(key) for row in rows} for rows in (before, after))
        return len(old) == len(new) == 1 and old != new

    return [key for key in keys if key not in _NOT_SETTINGS and is_changed(key)]


def data_name(row: Row) -> str:
    return PurePath(row.settings.get(_PATH_KEY) or "").name


def score_kind(row: Row) -> str:
    """Two rows' scores can be compared only if this is the same for both."""
    result, monitor = row.ok_trials[0].result, row.monitor
    assert monitor
    # The first release stored no task, and had these two.
    task = result.task or ("language_model" if monitor.name == "perplexity" else "classification")
    loss = [result.applied.loss or row.settings.get("loss")] if monitor.name == "loss" else []
    data = [data_name(row), *(row.settings.get(key) for key in _DATA_KEYS)]
    return repr([task, monitor.name, monitor.higher_is_better, *loss, *data])


def _setting(row: Row, keys: Sequence[str]) -> str:
    return repr([row.settings.get(key) for key in keys])
