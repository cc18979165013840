"""One split of the dataset as arrays in main memory, which is how Keras programs usually hold data."""

import numpy as np


class Samples:
    def __init__(self, count: int, shape: tuple[int, ...], dtype: str, side: int | None) -> None:
        """`side` is the size of a crop. If it is given, the stored images are larger than that."""
        self.inputs, self.labels = np.empty((count, *shape), dtype), np.empty(count, np.int32)
        self._side, self._filled = side, 0

    def add(self, inputs: np.ndarray, labels: np.ndarray) -> None:
        places = slice(self._filled, self._filled + len(labels))
        self.inputs[places], self.labels[places], self._filled = inputs, labels, places.stop

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gather a batch. A row is (index), or with augmentation (index, top, left, flip)."""
        labels, side = self.labels[rows[:, 0]], self._side
        if side is None:
            return self.inputs[rows[:, 0]], labels
        crops = [
            self.inputs[index, top : top + side, left : left + side][:, :: -1 if flip else 1]
            for index, top, left, flip in rows.tolist()
        ]
        return np.stack(crops), labels
