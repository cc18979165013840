"""Splits that keep each group on one side, or that validate on what comes later than the training rows."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from runner.errors import RequestError, warn
from runner.spec.components import DatasetSpec

Split = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class ByGroup:
    # Each row's group, as a number.
    groups: np.ndarray

    def set_aside(self, rows: np.ndarray, share: float, random: np.random.RandomState) -> Split:
        groups = self._shuffled(rows, random)
        is_aside = groups >= _first_aside(groups, share, "group")
        return rows[~is_aside], rows[is_aside]

    def fold(self, rows: np.ndarray, dataset: DatasetSpec, random: np.random.RandomState) -> Split:
        from sklearn.model_selection import GroupKFold  # Imported here because it takes a second.

        groups = self._shuffled(rows, random)
        if (count := groups.max() + 1) < (dataset.folds or 0):
            raise RequestError(f"There are only {count} groups for {dataset.folds} folds. Lower folds.")
        train, val = next(islice(GroupKFold(dataset.folds).split(groups, groups=groups), dataset.fold, None))
        return rows[train], rows[val]

    def _shuffled(self, rows: np.ndarray, random: np.random.RandomState) -> np.ndarray:
        groups = _ranks(self.groups[rows])
        return np.asarray(random.permutation(groups.max() + 1)[groups])


@dataclass(frozen=True)
class ByTime:
    """Rows of the same moment stay together. With `groups`, a group counts from its first row."""

    times: np.ndarray
    groups: np.ndarray | None = None

    def set_aside(self, rows: np.ndarray, share: float, random: np.random.RandomState) -> Split:
        moments = self._moments(rows)
        is_aside = moments >= _first_aside(moments, share, "time")
        return self._before(rows[~is_aside], rows[is_aside])

    def fold(self, rows: np.ndarray, dataset: DatasetSpec, random: np.random.RandomState) -> Split:
        """Each fold trains on all that came before it, as with scikit-learn's TimeSeriesSplit."""
        assert dataset.folds is not None
        assert dataset.fold is not None
        moments = self._moments(rows)
        count = moments.max() + 1
        if not (length := count // (dataset.folds + 1)):
            raise RequestError(f"There are only {count} times for {dataset.folds} folds. Lower folds.")
        start = count - (dataset.folds - dataset.fold) * length
        return self._before(rows[moments < start], rows[(moments >= start) & (moments < start + length)])

    def _moments(self, rows: np.ndarray) -> np.ndarray:
        if self.groups is None:
            return _ranks(self.times[rows])
        groups = _ranks(self.groups[rows])
        starts = np.full(groups.max() + 1, np.inf)
        np.minimum.at(starts, groups, self.times[rows])
        return _ranks(starts)[groups]  # type: ignore[no-any-return]

    def _before(self, train: np.ndarray, val: np.ndarray) -> Split:
        is_late = self.times[train] >= self.times[val].min()
        if is_late.any():
            warn(
                f"{is_late.sum():,} rows are left out: their groups are trained on, but they are not earlier "
                "than the rows that are set aside."
            )
        return train[~is_late], val


def _ranks(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _first_aside(ranks: np.ndarray, share: float, key: str) -> int:
    """The rank from which on the rows come nearest to this share of all."""
    before = np.cumsum(np.bincount(ranks))[:-1]
    if not before.size:
        raise RequestError(f"The rows cannot be split, as they all have one {key}. Check dataset.{key}.")
    if not share:
        raise RequestError("Nothing is left to validate on. dataset.val_share must be above 0.")
    return int(np.abs(before - (1 - share) * len(ranks)).argmin()) + 1
