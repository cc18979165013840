"""How far a trial has got. This record is what is saved, resumed and summarised."""

import math
from dataclasses import dataclass, field

from runner.tasks import Score
from runner.trial.stopwatch import Timings


@dataclass(frozen=True)
class LossPoint:
    step: int
    lr: float
    # The samples since the point before, and their mean loss.
    samples: int
    loss: float


@dataclass
class BestEvaluation:
    steps: int
    score: Score
    # Whether its weights are also the trial's last.
    is_last: bool = False
    test_score: Score | None = None


@dataclass
class TrainState:
    steps: int = 0
    timings: Timings = field(default_factory=Timings)
    eval_seconds: float = 0.0

    # The training time of each whole epoch, and the training time at which this one began.
    epoch_seconds: list[float] = field(default_factory=list)
    epoch_started: float = 0.0
    # torch's generator as this epoch began, from which `shuffle=global` drew the order.
    epoch_rng_state: bytes = b""

    first_point: LossPoint | None = None
    last_point: LossPoint | None = None
    samples_since_point: int = 0
    epoch_loss_sum: float = 0.0
    epoch_samples: int = 0

    score: Score | None = None
    test_score: Score | None = None
    best: BestEvaluation | None = None
    evaluations_without_gain: int = 0
    best_loss: float = math.inf
    best_accuracy: float | None = None
    # The steps and the training time at which `target_accuracy` was first reached.
    reached_target: tuple[int, float] | None = None

    @property
    def epochs(self) -> int:
        return len(self.epoch_seconds)

    @property
    def train_loss(self) -> float | None:
        """The mean of the latest epoch, so far."""
        return self.epoch_loss_sum / self.epoch_samples if self.epoch_samples else None
