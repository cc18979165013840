"""A part of the dataset as arrays in main memory, which is what Keras programs train from."""

import numpy as np


class Samples:
    def __init__(self, count: int, shape: tuple[int, ...], dtype: str, side: int | None) -> None:
        """With `side`, the images are larger than that, and each row says where to crop."""
        self.inputs, self.labels = np.empty((count, *shape), dtype), np.empty(count, np.int32)
        self._side, self._filled = side, 0

    def add(self, inputs: np.ndarray, labels: np.ndarray) -> None:
        places = slice(self._filled, self._filled + len(labels))
        self.inputs[places], self.labels[places], self._filled = inputs, labels, places.stop

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A row is an index, and with augmentation also the crop's top, its left, and whether to flip."""
        labels, side = self.labels[rows[:, 0]], self._side
        if side is None:
            return self.inputs[rows[:, 0]], labels
        crops = [
            self.inputs[index, top : top + side, left : left + side][:, :: -1 if flip else 1]
            for index, top, left, flip in rows.tolist()
        ]
        return np.stack(crops), labels
