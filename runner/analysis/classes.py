"""Precision, recall and F1 of each class."""

from collections import Counter
from dataclasses import dataclass

from runner.records.result import Confusion


@dataclass(frozen=True)
class ClassScore:
    """A score is None if its denominator is 0, because the class was never predicted or never occurred."""

    name: str
    precision: float | None
    recall: float | None
    f1: float | None
    support: int


def class_scores(confusion: Confusion) -> list[ClassScore]:
    correct, actual, predicted = Counter[int](), Counter[int](), Counter[int]()
    for truth, guess, count in confusion.counts:
        actual[truth] += count
        predicted[guess] += count
        correct[truth] += count * (truth == guess)
    return [
        ClassScore(
            name,
            precision=_fraction(correct[index], predicted[index]),
            recall=_fraction(correct[index], actual[index]),
            f1=_fraction(2 * correct[index], predicted[index] + actual[index]),
            support=actual[index],
        )
        for index, name in enumerate(confusion.classes)
    ]


def _fraction(part: int, whole: int) -> float | None:
    return part / whole if whole else None
