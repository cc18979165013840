"""The settings of what a `_target_` builds: the model, the dataset and so on."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from runner.old_paths import current_target
from runner.spec.dataset_traits import dataset_traits
from runner.spec.fine_tuning import HfOptions
from runner.spec.values import BelowOne, Count, NonNegative, Positive, Settings, Share, Whole, absolute

# What a dataset holds and a model takes. Their YAML calls it `task`.
Modality = Literal["images", "text"]

# The groups whose options name a `_target_`, and all groups.
COMPONENTS = ("model", "dataset", "optimizer", "scheduler", "loss", "task")
GROUPS = (*COMPONENTS, "adapter")

TORCHVISION = "runner.models.zoo.torchvision_classifier"
TORCHVISION_SEGMENTER = "runner.models.zoo.torchvision_segmenter"
TIMM = "runner.models.published.timm_classifier"
HF = ("runner.models.hf.build", "runner.models.raschka_gpt2.build")
# The targets whose arguments are known. Others may use the same names for other things.
_BUILT_IN = re.compile(r"runner\..*|torch\.optim\.(Adadelta|Adam|AdamW|SGD)|torch\.nn\.CrossEntropyLoss")

# Accepts `512` for `[512]`.
_ONE_OR_MORE = BeforeValidator(lambda given: (given,) if isinstance(given, int | float) else given)
_Counts = Annotated[tuple[Count, ...], _ONE_OR_MORE]
_Path = Annotated[Path, BeforeValidator(absolute)]


class _BuiltInArguments(Settings):
    """What the built-in factories take, so that a wrong value stops the sweep before it starts."""

    model_config = ConfigDict(extra="allow")

    activation: Literal["relu", "gelu", "sigmoid", "tanh"] = "relu"
    architecture: str = ""
    aux_loss: bool = False
    aux_weight: NonNegative = 0
    betas: tuple[BelowOne, BelowOne] = (0, 0)
    bias: bool = False
    channels: Count = 1
    classes: Count = 1
    conv_dropout: BelowOne = 0
    depth: Count = 1
    dropout: BelowOne = 0
    eps: Positive = 1
    every: Count | None = None
    filters: _Counts = ()
    fit: Literal["crop", "pad", "stretch"] = "crop"
    gamma: Positive = 1
    heads: Count = 1
    hidden: _Counts = ()
    image_column: str | None = None
    image_dir: _Path | None = None
    image_folder: str | None = None
    images: bool | None = None
    init: Literal["torch", "glorot"] = "torch"
    inputs_key: str | None = None
    kernel: Count = 1
    label_column: str | tuple[str, ...] | None = None
    label_smoothing: Annotated[NonNegative, Field(le=1)] = 0
    labels_key: str | None = None
    layers: Count = 1
    mask_folder: str | None = None
    milestones: _Counts | None = None
    min_lr: NonNegative = 0
    momentum: BelowOne = 0
    names: tuple[str, ...] | None = None
    nesterov: bool = False
    padding: Whole = 0
    pct_start: Share = 1
    pool_every: Count = 1
    repo: str = ""
    revision: str | None = None
    rho: Share = 1
    skip_unpaired: bool = False
    skip_unreadable: bool = False
    split_column: str | None = None
    threshold: Count | None = None
    unit: Literal["epochs", "steps"] = "epochs"
    warmup_steps: Whole = 0
    weight_decay: NonNegative = 0
    width: Count = 1


class Component(Settings):
    """A factory named by `_target_`. Keys that are not fields here are its arguments."""

    model_config = ConfigDict(extra="allow")

    name: str
    target: Annotated[str, AfterValidator(current_target)] = Field(alias="_target_")

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @property
    def is_torchs_own(self) -> bool:
        return self.target.partition(".")[0] == "torch"

    @model_validator(mode="before")
    @classmethod
    def _check_built_in(cls, given: Any) -> Any:
        if isinstance(given, dict) and _BUILT_IN.fullmatch(str(given.get("_target_"))):
            is_auto = given["_target_"] == "torch.optim.AdamW" and given.get("weight_decay") == "auto"
            checked = _BuiltInArguments.model_validate(given | {"weight_decay": 0} if is_auto else given)
            dumped = checked.model_dump(mode="json", exclude_unset=True)
            return dumped | {"weight_decay": "auto"} if is_auto else dumped
        return given


class ModelSpec(Component):
    task: Modality = "images"
    min_size: Count = 1
    size_multiple: Count = 1
    # True for the default published weights. Text names other published weights, or a file.
    pretrained: bool | str | None = None
    # True freezes all but the heads. Otherwise these are the names of the layers to freeze.
    freeze: bool | tuple[str, ...] | None = None

    @property
    def is_torchvision(self) -> bool:
        return self.target in (TORCHVISION, TORCHVISION_SEGMENTER)

    @property
    def hf(self) -> HfOptions | None:
        """None unless it is a Hugging Face model."""
        return HfOptions(**self.arguments) if self.target in HF else None

    @property
    def weights_file(self) -> Path | None:
        return Path(self.pretrained) if isinstance(self.pretrained, str) and "/" in self.pretrained else None

    @property
    def may_take_rows(self) -> bool:
        """Of the built-in models, only the MLP takes a flat row of numbers."""
        return self.target == "runner.models.small.mlp" or not self.target.startswith("runner.models.")

    @property
    def wants_published_weights(self) -> bool:
        return bool(self.pretrained) and self.weights_file is None

    @model_validator(mode="after")
    def _check_hf_keys(self) -> Self:
        if options := self.hf:
            if self.wants_published_weights and self.pretrained is not True:
                raise ValueError(
                    f"model=hf has no weights '{self.pretrained}'. Choose with model.repo and model.revision."
                )
            assert self.model_extra is not None
            self.model_extra["repo"] = options.repo  # The trial is later used from other folders.
        return self

    @field_validator("pretrained", mode="before")
    @classmethod
    def _absolute_file(cls, given: Any) -> Any:
        return str(absolute(given)) if isinstance(given, str) and re.search(r"[./]", given) else given

    @field_validator("freeze", mode="before")
    @classmethod
    def _one_layer(cls, given: Any) -> Any:
        return (given,) if isinstance(given, str) else given

    def least_size(self, at_least: int) -> int:
        """The smallest side of `at_least` pixels or more that the model takes."""
        return -(-max(at_least, self.min_size) // self.size_multiple) * self.size_multiple


class Download(Settings):
    """Published files: each is at `<mirror><name>`, with `.gz` if gzipped, or in `<mirror><archive>`."""

    mirrors: tuple[str, ...] = Field(min_length=1)
    folder: str
    files: dict[str, str]
    gzipped: bool = True
    archive: str | None = None


class DatasetSpec(Component):
    task: Modality = "images"
    path: _Path | None = None
    context: Count | None = None
    size: Count | None = None
    resize: Count | None = None
    holdout: BelowOne | None = None
    limit: Count | None = None
    val_limit: Count | None = None
    mean: Annotated[tuple[float, ...], Field(min_length=1), _ONE_OR_MORE] | None = None
    std: Annotated[tuple[Positive, ...], Field(min_length=1), _ONE_OR_MORE] | None = None
    # Where the data brings no validation set: the share to set aside, and the seed that picks it.
    val_share: BelowOne | None = None
    split_seed: Whole | None = None
    # A sweep sets these two for each trial of a cross-validation: `fold` counts from 0 to `folds` - 1.
    folds: Annotated[Count, Field(ge=2)] | None = None
    fold: Whole | None = None
    # For a Dataset of the user's: what its `split` calls the validation set, and how many classes it has.
    val_split: str | None = None
    num_classes: Count | None = None
    # A bool is passed on to the factory, because torchvision's datasets take one.
    download: Download | bool | None = None

    @model_validator(mode="after")
    def _check_fold(self) -> Self:
        if self.fold is not None and self.fold >= (self.folds or 0):
            raise ValueError(
                "dataset.fold counts from 0 to dataset.folds - 1. To run every fold, use folds=K."
            )
        return self

    @model_validator(mode="after")
    def _check_own_keys(self) -> Self:
        if options := dataset_traits(self.target).options:
            options.model_validate(self.arguments)
        return self

    @property
    def unused_keys(self) -> list[str]:
        """The keys that are set, but that this dataset would ignore."""
        unused = dataset_traits(self.target).unused_keys
        unused += ("context",) * (self.is_own_files and not self.needs_tokenizer)
        return [key for key in unused if getattr(self, key) is not None]

    @property
    def needs_tokenizer(self) -> bool:
        traits = dataset_traits(self.target)
        return traits.needs_tokenizer or bool(traits.options and self.arguments.get("text"))

    @property
    def is_own_files(self) -> bool:
        return dataset_traits(self.target).reads_own_files

    @property
    def published(self) -> Download | None:
        return self.download if isinstance(self.download, Download) else None
