"""The interface between what is learned and the code that trains, times and reports it."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from runner.data.loaded import Examples
from runner.data.loaders.collation import stack
from runner.errors import RequestError
from runner.records.diagnostics import Diagnostics
from runner.records.result import Confusion
from runner.records.sample_format import SampleFormat
from runner.spec.task_traits import TargetKind
from runner.tasks.calling import call_model
from runner.tasks.outputs import as_columns

# What `Task.observe` kept of an evaluation: tensors by name, each with one row per sample.
Observed = dict[str, Tensor]

_PARTS = 10


@dataclass(frozen=True)
class Score:
    """The outcome of one evaluation."""

    # The loss, and then the task's own scores.
    values: dict[str, float]
    # How many samples, or tokens, were scored.
    targets: int
    # What knowing nothing gives for the task's leading score.
    baseline: float | None = None
    # By how much the leading score and the baseline could differ by chance.
    standard_error: float = 0.0
    sparse_confusion: Confusion | None = None

    @property
    def loss(self) -> float:
        return self.values["loss"]

    @property
    def accuracy(self) -> float | None:
        return self.values.get("accuracy")

    @property
    def confusion(self) -> Tensor | None:
        """Counts of true class by predicted class. It is built on demand, because it can be huge."""
        if self.sparse_confusion is None:
            return None
        matrix = torch.zeros([len(self.sparse_confusion.classes)] * 2, dtype=torch.int64)
        true, predicted, counts = torch.tensor(self.sparse_confusion.counts).view(-1, 3).long().T
        matrix[true, predicted] = counts
        return matrix


@dataclass(frozen=True)
class Untrained:
    """The validation loss before training, and by how much its fall could be chance."""

    loss: float
    standard_error: float


def _ignore(remark: str) -> None:
    pass


class Task(nn.Module, ABC):
    """A subclass must define `loss`. Everything else has a default.

    A task is a module, so its parameters are trained with the model's and its buffers follow the device.
    """

    # The leading score, and its direction.
    monitor: ClassVar[str] = "loss"
    higher_is_better: ClassVar[bool] = False
    # What the dataset must hold, as its YAML says under `task`: images or text. None takes either.
    modality: ClassVar[str | None] = None
    # What the data's targets must be. With None, `collate` gets the samples of a user's Dataset as they are.
    target_kind: ClassVar[TargetKind | None] = None
    # The `loss` option that it uses unless the settings choose another.
    default_loss: ClassVar[str] = "cross_entropy"
    # Whether a CUDA graph may replay the methods below, which needs them to keep no state in Python.
    supports_cuda_graphs: ClassVar[bool] = False
    frameworks: ClassVar[tuple[str, ...]] = ("torch",)
    # Whether `run_model` predicts from inputs that have not been through `split`.
    takes_bare_inputs: ClassVar[bool] = False

    # Set it to have speed reported in tokens too.
    tokens_per_sample: int | None = None
    # Whether the gradient is that of the samples' summed loss. `loss` returns the mean either way.
    sums_gradients = False
    # The `loss` option that it was given, for the result.
    loss_name: str | None = None
    # Where the samples of a user's Dataset have their inputs and their target.
    sample_format: SampleFormat | None = None
    # Set when training is over, if the task has no `baseline`.
    untrained: Untrained | None = None

    def __init__(self) -> None:
        super().__init__()
        # Tells the result of something that was chosen for the user.
        self.remark: Callable[[str], None] = _ignore

    def __init_subclass__(cls) -> None:
        # A subclass changes what is computed, so it cannot inherit these promises.
        for promise in ("supports_cuda_graphs", "frameworks"):
            setattr(cls, promise, vars(cls).get(promise, getattr(Task, promise)))

    # From samples to a loss

    # Makes a batch, which may be any nest of tensors. It runs on the CPU, possibly in a worker.
    collate = staticmethod(stack)

    def split(self, batch: Any) -> tuple[Any, Any]:
        """The inputs and the targets of a batch that is on the device."""
        format = self.sample_format
        if format and not format.is_split and format.target is not None:
            return format.split_batch(batch)
        if not isinstance(batch, tuple | list) or len(batch) != 2 or (format and not format.is_split):
            raise RequestError(
                "It is not clear which of a sample's members is its target. Add +dataset.target=, or give "
                f"{type(self).__name__} a method split(self, batch) that returns the inputs and the targets."
            )
        return batch[0], batch[1]

    def model_arguments(self) -> dict[str, Any]:
        """Further arguments for a model's factory that names them, such as `num_classes`."""
        return {}

    def run_model(self, model: nn.Module, inputs: Any) -> Any:
        """The model's outputs. Only this method runs under autocast."""
        return call_model(model, inputs, self.sample_format)

    def infer(self, model: nn.Module, inputs: Any) -> Any:
        """As `run_model`, where no loss follows: in `predict`, `export` and `mode=inference`."""
        return self.run_model(model, inputs)

    def check_model(self, model: nn.Module) -> None:
        """Raise if the task would train this model wrongly. It is on the CPU, and in eval mode."""

    @abstractmethod
    def loss(self, outputs: Any, targets: Any) -> Tensor:
        """The batch's mean loss, as one number. The outputs may be in half precision."""

    def loss_denominator(self, targets: Any) -> Tensor:
        """Define this if `loss` is a mean over something other than samples: return what it divides by.

        Accumulation then gives the gradient of one large batch. If it can be 0, `loss` should not divide
        by it without a clamp, or the gradient is NaN.
        """
        raise NotImplementedError

    @property
    def is_weighted(self) -> bool:
        return type(self).loss_denominator is not Task.loss_denominator

    @property
    def guesses_denominator(self) -> bool:
        """Whether the loss is only assumed to be a mean over samples."""
        return False

    def why_no_mixing(self) -> str | None:
        """None if `loss` takes the targets of `mixup` and `cutmix`, in which a class is a row of shares."""
        return "its loss may not take mixed targets. If it does, have its why_no_mixing() return None"

    def predictions_in(self, outputs: Any) -> Any:
        """The part of the model's outputs that holds its predictions."""
        return outputs

    def predict(self, outputs: Any) -> Any:
        """The answers that the outputs stand for."""
        return outputs

    def answers(self, outputs: Any) -> dict[str, list[Any]]:
        """The columns that `runner predict` writes for a batch, from outputs on the CPU."""
        return as_columns(self.predict(outputs))

    # From an evaluation to scores

    def observe(self, outputs: Any, targets: Any) -> Observed:
        """What `scores` needs of a batch. It stays on the device until the evaluation ends."""
        return {}

    def observe_batch(self, outputs: Any, targets: Any, samples: int) -> Observed:
        """As `observe`, for a task that needs to be told how many samples the batch has."""
        return self.observe(outputs, targets)

    def scores(self, observed: Observed) -> dict[str, float]:
        """Scores besides the loss, from the rows of the whole evaluation, on the CPU."""
        return {}

    def baseline(self, observed: Observed) -> float | None:
        """The leading score of a model that knows nothing. Without it, the untrained model's loss is used."""
        return None

    @property
    def has_baseline(self) -> bool:
        return type(self).baseline is not Task.baseline

    def metric_inputs(self, outputs: Any, targets: Any) -> tuple[Any, Any]:
        """What the `metrics` are updated with: predictions and targets, as torchmetrics takes them."""
        return self.predict(outputs), targets

    def metric_arguments(self) -> dict[str, Any]:
        """Offered to each metric's factory, such as `task` and `num_classes`."""
        return {}

    def diagnose(self, observed: Observed, examples: Examples) -> Diagnostics | None:
        """What the report shows of the last validation. The rows are in the validation set's order."""
        return None

    def summarize(self, loss: float, samples: int, observed: Observed) -> Score:
        values = {"loss": loss} | {name: float(value) for name, value in self.scores(observed).items()}
        if self.monitor not in values:
            raise RequestError(
                f"{type(self).__name__}.monitor is '{self.monitor}', but its scores are "
                f"{', '.join(values)}. Have scores() return it."
            )
        baseline = self.baseline(observed)
        values = dict.fromkeys(["loss", self.monitor], loss) | values  # Tables show the second one.
        if baseline is None:
            return Score(values, samples)
        return Score(values, samples, float(baseline), self.standard_error(observed, float(baseline)))

    def standard_error(self, observed: Observed, baseline: float) -> float:
        """Estimated from the spread between parts of the evaluation. It is 0 if those cannot be scored."""
        gaps = []
        for start in range(_PARTS):
            part = {name: rows[start::_PARTS] for name, rows in observed.items()}
            with suppress(Exception):  # A small part may lack what a score needs, such as both classes.
                gaps.append(float(self.scores(part)[self.monitor]) - float(self.baseline(part) or 0))
        gaps = [gap for gap in gaps if math.isfinite(gap)]
        return statistics.stdev(gaps) / math.sqrt(len(gaps)) if len(gaps) > 1 else 0.0

    def has_learned(self, score: Score) -> bool | None:
        """Whether the leading score beats the baseline by two standard errors."""
        if self.untrained:
            return self.untrained.loss - score.loss > 2 * self.untrained.standard_error
        if score.baseline is None:
            return None
        gap = score.values[self.monitor] - score.baseline
        return (gap if self.higher_is_better else -gap) > 2 * score.standard_error

    def describe_failure_to_learn(self, score: Score) -> str:
        if self.untrained:
            return (
                f"The model is not clearly better than before training: the validation loss is "
                f"{score.loss:.3g}, against {self.untrained.loss:.3g}."
            )
        return (
            f"The model is not clearly better than knowing nothing: {self.monitor} is "
            f"{score.values[self.monitor]:.3g}, against {score.baseline:.3g}."
        )

    def warnings(self, score: Score) -> list[str]:
        """Other reasons to distrust the last evaluation."""
        unsound = [f"{name} is {value}" for name, value in score.values.items() if not math.isfinite(value)]
        return [f"The last evaluation's {', '.join(unsound)}, which is stored as null."] if unsound else []
