"""One or more numbers for each sample."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from runner.common.text import format_number
from runner.data.loaded import Examples
from runner.records.diagnostics import Diagnostics, Scatter
from runner.records.targets import TargetInfo
from runner.tasks.base import Observed
from runner.tasks.losses import mean_loss
from runner.tasks.mistakes import MAX_CURVES, worst_mistakes
from runner.tasks.outputs import as_rows
from runner.tasks.supervised import Supervised

_SCATTER_POINTS = 1000


class Regression(Supervised):
    """The loss is computed on the targets as the data gives them, and the scores in their own units."""

    monitor = "rmse"
    modality = "images"
    target_kind = "numbers"
    default_loss = "mse"
    supports_cuda_graphs = True
    frameworks = ("torch", "mlx")

    def __init__(self, loss_function: Callable[..., Any], target_info: TargetInfo) -> None:
        super().__init__()
        self.loss_function, self.names = loss_function, target_info.names
        self.sums_gradients = getattr(loss_function, "reduction", None) == "sum"
        # Not buffers: MPS has no float64, and float32 would round a large mean.
        self._mean = torch.tensor(target_info.mean or 0, dtype=torch.float64)
        self._std = torch.tensor(target_info.std or 1, dtype=torch.float64)

    def fits(self, tensor: Tensor) -> bool:
        return (tensor.shape[1:] or (1,)) == (len(self.names),)

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        return mean_loss(self.loss_function, self._rows(outputs), targets, self.sums_gradients)

    def why_no_mixing(self) -> str | None:
        return None

    def predict(self, outputs: Any) -> Tensor:
        rows = self._rows(outputs)
        return rows * self._std.to(rows) + self._mean.to(rows)

    def answers(self, outputs: Any) -> dict[str, list[Any]]:
        headings = [f"prediction_{name}" for name in self.names] if len(self.names) > 1 else ["prediction"]
        return dict(zip(headings, self._in_own_units(self._rows(outputs)).T.tolist(), strict=True))

    def observe(self, outputs: Any, targets: Tensor) -> Observed:
        return {"predicted": self._rows(outputs), "true": targets}

    def scores(self, observed: Observed) -> dict[str, float]:
        """With several targets, each score is the mean of theirs."""
        errors, true = self._errors(observed), self._in_own_units(observed["true"])
        squared = errors.square().mean(0)
        scores = {
            "rmse": squared.sqrt().mean(),
            "mae": errors.abs().mean(),
            "r2": (1 - squared / true.var(0, correction=0)).mean(),
        }
        if 1 < len(self.names) <= MAX_CURVES:
            scores |= {f"rmse_{name}": own for name, own in zip(self.names, squared.sqrt(), strict=True)}
        return {name: float(value) for name, value in scores.items()}

    def baseline(self, observed: Observed) -> float:
        """The error of always predicting the mean."""
        return float(self._in_own_units(observed["true"]).std(0, correction=0).mean())

    def standard_error(self, observed: Observed, baseline: float) -> float:
        """From each sample's gain over the mean. The factor turns squared errors into their roots."""
        true, squared = self._in_own_units(observed["true"]), self._errors(observed).square()
        of_mean = (true - true.mean(0)).square()
        gains = ((of_mean - squared) / (of_mean.mean(0).sqrt() + squared.mean(0).sqrt())).mean(1)
        return float(gains.std(correction=0).nan_to_num()) / math.sqrt(len(gains))

    def metric_inputs(self, outputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
        predicted, true = (self._in_own_units(each).squeeze(1) for each in (self._rows(outputs), targets))
        return predicted, true

    def metric_arguments(self) -> dict[str, Any]:
        return {"num_outputs": len(self.names)}

    def diagnose(self, observed: Observed, examples: Examples) -> Diagnostics:
        predicted, true = (self._in_own_units(observed[name]) for name in ("predicted", "true"))
        errors, kept = predicted - true, torch.linspace(0, len(true) - 1, _SCATTER_POINTS).long().unique()
        scatters = [
            Scatter(name=name, true=true[kept, n].tolist(), predicted=predicted[kept, n].tolist())
            for n, name in enumerate(self.names[:MAX_CURVES])
        ]
        badness, worst = (errors.abs() / true.std(0, correction=0).clamp_min(1e-30)).max(1)

        def describe(row: int) -> tuple[str, str, str]:
            n = int(worst[row])
            which = f" in {self.names[n]}" if len(self.names) > 1 else ""
            return (
                f"{true[row, n]:.7g}",
                f"{predicted[row, n]:.7g}",
                f"off by {format_number(abs(float(errors[row, n])))}{which}",
            )

        return Diagnostics(scatters=scatters, mistakes=worst_mistakes(badness, examples, describe))

    def _rows(self, outputs: Any) -> Tensor:
        return as_rows(self.predictions_in(outputs), len(self.names), "targets")

    def _in_own_units(self, rows: Tensor) -> Tensor:
        return rows.cpu().double() * self._std + self._mean

    def _errors(self, observed: Observed) -> Tensor:
        return (observed["predicted"].double() - observed["true"]) * self._std
