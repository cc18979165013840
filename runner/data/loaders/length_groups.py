"""Splitting a batch of texts into groups of similar length, which need less padding than the whole."""

import numpy as np

# A further pass through the model costs a CPU about as much as this many tokens.
_TOKENS_PER_PASS = 128


def length_groups(widths: np.ndarray) -> list[np.ndarray]:
    """The rows of each group. A group is cut in two wherever that saves more padding than its pass costs."""

    def split(rows: np.ndarray) -> list[np.ndarray]:
        saved = np.arange(1, len(rows) + 1) * (widths[rows[-1]] - widths[rows])
        if saved.max() <= _TOKENS_PER_PASS:
            return [rows]
        cut = saved.argmax() + 1
        return [*split(rows[cut:]), *split(rows[:cut])]

    groups = split(np.argsort(widths, kind="stable"))
    return [np.sort(rows) for rows in groups]
