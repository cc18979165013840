"""The settings that vary the training samples."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from runner.spec.components import Component
from runner.spec.values import Count, NonNegative, Settings, Share, Whole, usual_spelling


def _switch(on: float, off: float | None) -> BeforeValidator:
    """`true` stands for the usual value."""
    return BeforeValidator(
        lambda given: on if given is True else off if given is False or given is None else given
    )


class AugmentationSpec(Settings):
    augment: Annotated[
        Literal["none", "crop", "flip", "crop_flip"], usual_spelling(crop_flip=["true"], none=["false"])
    ]
    resized_crop: Annotated[Share | None, _switch(0.08, None)] = None
    randaugment: Annotated[Annotated[Whole, Field(le=30)] | None, _switch(9, None)] = None
    randaugment_ops: Annotated[Count, Field(le=100)] = 2
    mixup: Annotated[NonNegative, _switch(0.2, 0)] = 0
    cutmix: Annotated[NonNegative, _switch(1, 0)] = 0
    transform: Component | None = None

    @property
    def image_augmentations(self) -> list[str]:
        """The keys that are set, of those that change one image at a time."""
        keys = ("resized_crop", "randaugment", "transform")
        return ["augment"] * (self.augment != "none") + [
            key for key in keys if getattr(self, key) is not None
        ]

    @property
    def mixing(self) -> list[str]:
        """The keys that are set, of those that mix two samples."""
        return [key for key in ("mixup", "cutmix") if getattr(self, key)]

    @property
    def augmentations(self) -> list[str]:
        return self.image_augmentations + self.mixing

    @field_validator("transform", mode="before")
    @classmethod
    def _name_transform(cls, given: Any) -> Any:
        return {"name": "transform", **given} if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _check_crops(self) -> Self:
        if self.resized_crop and "crop" in self.augment:
            raise ValueError(f"resized_crop and augment={self.augment} both crop. Use augment=flip or none.")
        return self
