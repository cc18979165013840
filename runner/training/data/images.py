"""A labelled image dataset, held as bytes."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Split:
    pixels: Tensor  # uint8: samples, channels, height, width
    labels: Tensor  # int64

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes + self.labels.nbytes

    def part(self, start: int, stop: int | None = None) -> "Split":
        if start == 0 and (stop is None or stop >= len(self)):
            return self
        # Copies, so that the rest can be freed.
        return Split(self.pixels[start:stop].clone(), self.labels[start:stop].clone())


@dataclass(frozen=True)
class ImageData:
    train: Split
    val: Split
    classes: list[str]
    # False where accuracy says nothing about real data.
    real: bool = True
