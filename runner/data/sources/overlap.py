"""Finding samples that are in more than one of the training, validation and test sets."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np

from runner.errors import warn

PART_NAMES = {"train": "training", "val": "validation", "test": "test"}
# Stands in for the hash of a sample that was not read.
UNKNOWN = 0

_MULTIPLIERS = np.random.RandomState(0).randint(2**64, size=1 << 12, dtype=np.uint64) | np.uint64(1)


def hash_rows(samples: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each sample's bytes. hashlib would need a slow call per sample."""
    content = np.ascontiguousarray(samples).reshape(len(samples), -1).view(np.uint8)
    words = content if content.shape[1] % 4 else content.view(np.uint32)
    hashes = np.ones(len(words), np.uint64)
    for start in range(0, words.shape[1], len(_MULTIPLIERS) - 1):
        block = words[:, start : start + len(_MULTIPLIERS) - 1]
        hashes = hashes * _MULTIPLIERS[-1] + np.einsum("ij,j->i", block, _MULTIPLIERS[: block.shape[1]])
    return hashes


def warn_of_overlap(hashes: Mapping[str, np.ndarray], advice: str = "Remove the duplicates.") -> None:
    """Each part has one hash per sample, or a row of several. Samples that share any hash are the same."""
    for earlier, later in combinations([part for part in PART_NAMES if part in hashes], 2):
        first, second = hashes[earlier], hashes[later]
        matches = _are_among(second, first) & (second != UNKNOWN)
        if shared := int(matches.reshape(len(second), -1).any(1).sum()):
            bound = "At least " if UNKNOWN in first or UNKNOWN in second else ""
            warn(
                f"{bound}{shared:,} of the {len(second):,} {PART_NAMES[later]} samples are also in the "
                f"{PART_NAMES[earlier]} set, so their scores may be too good. {advice}"
            )


def _are_among(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """As numpy.isin, which is several times slower on a million hashes."""
    known = np.sort(np.append(others, np.full(1, UNKNOWN, others.dtype)))
    found: np.ndarray = known[np.searchsorted(known, hashes) % len(known)] == hashes
    return found
