"""`task=auto`."""

from runner.errors import RequestError
from runner.records.targets import TargetInfo
from runner.spec import Component

_BY_KIND = {
    "classes": "classification.Classification",
    "numbers": "regression.Regression",
    "labels": "multilabel.Multilabel",
    "masks": "segmentation.Segmentation",
    "tokens": "language_model.LanguageModel",
}


def choose(target_info: TargetInfo | None) -> Component:
    """The task that learns such targets."""
    if target_info is None:
        raise RequestError(
            "task=auto cannot tell what to learn from these samples. Write a task of your own."
        )
    target = _BY_KIND[target_info.kind]
    return Component.model_validate({"name": target.partition(".")[0], "_target_": f"runner.tasks.{target}"})
