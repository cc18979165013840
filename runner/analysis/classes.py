"""Precision, recall and F1 of each class."""

from collections import Counter
from dataclasses import dataclass

from runner.records.result import Confusion


@dataclass(frozen=True)
class ClassScore:
    """None where there is nothing to divide by: the class was never predicted, or never occurred."""

    name: str
    precision: float | None
    recall: float | None
    f1: float | None
    support: int


def class_scores(confusion: Confusion) -> list[ClassScore]:
    right, actual, predicted = Counter[int](), Counter[int](), Counter[int]()
    for truth, guess, count in confusion.counts:
        actual[truth] += count
        predicted[guess] += count
        right[truth] += count * (truth == guess)
    return [
        ClassScore(
            name,
            precision=_share(right[index], predicted[index]),
            recall=_share(right[index], actual[index]),
            f1=_share(2 * right[index], predicted[index] + actual[index]),
            support=actual[index],
        )
        for index, name in enumerate(confusion.classes)
    ]


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
