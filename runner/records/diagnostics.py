"""diagnostics.json: a closer look at the last validation, for the report. Its size is bounded."""

from pydantic import Field

from runner.records.result import Record


class Scatter(Record):
    """Predicted against true for one target, in its own units. It holds a sample of the points."""

    name: str
    true: list[float]
    predicted: list[float]


class RankingCurves(Record):
    """One class or label against the rest."""

    name: str
    # (false positive rate, true positive rate) and (recall, precision).
    roc: list[tuple[float, float]]
    precision_recall: list[tuple[float, float]]
    auroc: float
    average_precision: float


class Mistake(Record):
    # The sample's path, or its row's number from 0.
    input: str
    true: str
    predicted: str
    # How bad it is, in words: "97% sure", "off by 12.5" or "IoU 0.31".
    detail: str
    # PNG files in base 64. The masks have the image's size, and are transparent where they are not drawn.
    image: str | None = None
    true_mask: str | None = None
    predicted_mask: str | None = None


class Piece(Record):
    """Part of a sample as a language model sees it."""

    text: str
    is_trained: bool


class Generation(Record):
    """What a language model makes of a validation prompt, taking the likeliest token each time."""

    prompt: str
    expected: str
    before: str
    after: str


class Diagnostics(Record):
    scatters: list[Scatter] = Field(default_factory=list)
    curves: list[RankingCurves] = Field(default_factory=list)
    # The worst first.
    mistakes: list[Mistake] = Field(default_factory=list)
    # For masks: samples of typical quality, and each class's colour as "#rrggbb".
    typical: list[Mistake] = Field(default_factory=list)
    colours: dict[str, str] = Field(default_factory=dict)
    # For a fine-tuned language model: one training sample, and its answers before and after training.
    sample: list[Piece] = Field(default_factory=list)
    generations: list[Generation] = Field(default_factory=list)
