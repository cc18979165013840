"""One class for each pixel."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.data.loaded import Examples
from runner.data.sources.mask_file import IGNORED
from runner.errors import RequestError
from runner.records.diagnostics import Diagnostics
from runner.records.targets import TargetInfo
from runner.tasks.base import Observed, Task
from runner.tasks.mistakes import THUMBNAIL_SIDE
from runner.tasks.overlays import overlays
from runner.tasks.pixel_loss import PixelLoss

# With more classes, none gets a score of its own.
_MAX_CLASS_SCORES = 32
# The report may show any validation mask, so all are kept, shrunk to about this many pixels in all.
_KEPT_PIXELS = 2**24


class Segmentation(Task):
    """The targets are masks of class numbers, in which 255 marks the pixels that do not count."""

    monitor = "iou"
    higher_is_better = True
    modality = "images"
    target_kind = "masks"
    supports_cuda_graphs = True
    frameworks = ("torch", "mlx")

    def __init__(
        self,
        loss_function: Callable[..., Any],
        target_info: TargetInfo,
        label_counts: Tensor | None = None,
        aux_weight: float = 0.5,
    ) -> None:
        """`label_counts` are the validation set's pixels of each class."""
        super().__init__()
        assert target_info.masks is not None
        self.classes, self._colours, self.aux_weight = (
            target_info.names,
            target_info.masks.colours,
            aux_weight,
        )
        self.loss_function = PixelLoss(loss_function, len(self.classes))
        self._takes_probabilities = isinstance(loss_function, nn.BCELoss)
        pixels = 0 if label_counts is None else int(label_counts.sum())
        self._least_stride = math.ceil(math.sqrt(pixels / _KEPT_PIXELS))

    def run_model(self, model: nn.Module, inputs: Tensor) -> Any:
        """The logits at the images' size. In training, an auxiliary head's come with them in a pair."""
        outputs = model(inputs)
        auxiliary = outputs.get("aux") if isinstance(outputs, Mapping) and self.training else None
        logits = self._logits(outputs, inputs)
        return logits if auxiliary is None else (logits, self._logits(auxiliary, inputs))

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        if isinstance(outputs, tuple):
            return self.loss(outputs[0], targets) + self.aux_weight * self.loss(outputs[1], targets)
        loss: Tensor = self.loss_function(outputs.float(), targets)
        return loss

    def loss_denominator(self, targets: Tensor) -> Tensor:
        return self.loss_function.denominator(targets)

    def why_no_mixing(self) -> str | None:
        return None

    def predict(self, outputs: Tensor) -> Tensor:
        if outputs.shape[1] == 1:
            return (outputs[:, 0] > (0.5 if self._takes_probabilities else 0)).long()
        return outputs.max(1).indices  # On the CPU, argmax is many times slower along this dimension.

    def probabilities(self, outputs: Tensor) -> Tensor:
        scores = outputs.float()
        if scores.shape[1] > 1:
            return scores if self._takes_probabilities else scores.softmax(1)
        second = scores if self._takes_probabilities else scores.sigmoid()
        return torch.cat([1 - second, second], dim=1)

    def answers(self, outputs: Tensor) -> dict[str, list[Any]]:
        """An array of class numbers for each image, at the size that the model saw."""
        return {"prediction": list(self.predict(outputs).byte().numpy())}

    def observe(self, outputs: Tensor, targets: Tensor) -> Observed:
        predicted, classes = self.predict(outputs), len(self.classes)

        def count(numbers: Tensor, where: Tensor) -> Tensor:
            totals = torch.zeros(len(numbers), classes, dtype=torch.int32, device=numbers.device)
            return totals.scatter_add_(1, numbers.flatten(1), where.flatten(1).int())

        counts = targets != IGNORED
        stride = max(self._least_stride, math.ceil(max(targets.shape[1:]) / THUMBNAIL_SIDE))
        return {
            "right": count(predicted, predicted == targets),
            "predicted": count(predicted, counts),
            "true": count(targets.where(counts, 0), counts),
            "predicted_mask": predicted[:, ::stride, ::stride].byte(),
            "true_mask": targets[:, ::stride, ::stride].byte(),
        }

    def scores(self, observed: Observed) -> dict[str, float]:
        """IoU and Dice are means over the classes that are in the masks or in the predictions."""
        right, predicted, true = (observed[name].sum(0).double() for name in ("right", "predicted", "true"))
        ious = right / (true + predicted - right)
        scores = {
            "iou": ious.nanmean(),
            "dice": (2 * right / (true + predicted)).nanmean(),
            "pixel_accuracy": right.sum() / true.sum(),
        }
        if len(self.classes) <= _MAX_CLASS_SCORES:
            scores |= {f"iou_{name}": ious[n] for n, name in enumerate(self.classes) if true[n]}
        return {name: float(value) for name, value in scores.items()}

    def baseline(self, observed: Observed) -> float | None:
        """The highest IoU that guessing can expect. The best guesser draws each class by its odds."""
        true = observed["true"].sum(0).double()
        shares = true[true > 0] / true.sum()
        if len(shares) < 2:
            return None
        odds = shares / (1 - shares)
        guessed = odds / odds.sum()
        return float((shares * guessed / (shares + guessed - shares * guessed)).mean())

    def metric_inputs(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each pixel that counts is a sample."""
        counts = targets != IGNORED
        probabilities = self.probabilities(outputs).movedim(1, -1)[counts]
        return probabilities[:, 1] if len(self.classes) == 2 else probabilities, targets[counts]

    def metric_arguments(self) -> dict[str, Any]:
        count = len(self.classes)
        return {"task": "binary"} if count == 2 else {"task": "multiclass", "num_classes": count}

    def diagnose(self, observed: Observed, examples: Examples) -> Diagnostics:
        right = observed["right"].double()
        ious = (right / (observed["true"] + observed["predicted"] - right)).nanmean(1)
        masks = observed["true_mask"], observed["predicted_mask"]
        return overlays(ious, *masks, self.classes, self._colours, examples)

    def _logits(self, outputs: Any, inputs: Tensor) -> Tensor:
        if isinstance(outputs, Mapping):  # torchvision says `out`, and Hugging Face `logits`.
            outputs = outputs.get("out", outputs.get("logits", outputs))
        elif isinstance(outputs, tuple | list) and outputs:
            outputs = outputs[0]
        if not isinstance(outputs, Tensor):
            raise RequestError(
                f"The model returned {type(outputs).__name__}. Have forward() return the logits, or a dict "
                "that has them under 'out'."
            )
        classes, size = len(self.classes), inputs.shape[2:]
        logits = outputs[:, None] if outputs.ndim == 3 else outputs
        # Some models stop at a half or a quarter of the size. Any other size would shift the mask.
        fits = logits.ndim == 4 and any(
            all(abs(side / stride - own) < 1 for side, own in zip(size, logits.shape[2:], strict=True))
            for stride in (1, 2, 4, 8, 16, 32)
        )
        if not fits or logits.shape[1] not in (classes, 1 if classes == 2 else classes):
            raise RequestError(
                f"The model returned shape {tuple(outputs.shape)}, but a score for each class at each pixel "
                f"needs {(len(inputs), classes, *size)}. Use model=unet, a torchvision model such as "
                "lraspp_mobilenet_v3_large, or size your model's last layer by num_classes."
            )
        return logits if logits.shape[2:] == size else functional.interpolate(logits, size, mode="bilinear")
