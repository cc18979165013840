"""What all charts share. A chart is plain data in plotly's format, which templates/charts.js draws."""

import html
import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

# The first six are Okabe and Ito's, for colour-blind readers. All show on white and on black.
PALETTE = ("#1f83c4", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8f6fd6", "#999933")
DASHES = ("solid", "dash", "dot")
GREY = "#8b949e"
RED = "#e5484d"

Options = dict[str, Any]  # A trace, an axis or a layout, as plotly.js takes it.

NUMBER: Options = {"tickformat": ",~g", "hoverformat": ",.7~g"}
COUNT: Options = {"tickformat": "~s", "hoverformat": ",.5~r"}
BYTES: Options = {"tickformat": "~s", "ticksuffix": "B", "hoverformat": ".3~s"}
PERCENT: Options = {"tickformat": "~%", "hoverformat": ".1%"}

_HOVER_LINE_LENGTH = 40


@dataclass(frozen=True)
class Series:
    """An entry of a legend. A click on it switches its traces off and on."""

    label: str
    colour: str
    dash: str = "solid"


@dataclass(frozen=True)
class Chart:
    title: str
    traces: list[Options]
    layout: Options
    height: int = 280  # In pixels, as is the width.
    min_width: int = 0  # A chart that needs a width gets a row of its own, and scrolls on a phone.


@dataclass(frozen=True)
class Panel:
    """Charts that share a legend. The legend is HTML, so that it wraps and takes the keyboard."""

    charts: list[Chart] = field(default_factory=list)
    legend: list[Series] = field(default_factory=list)
    column_width: int = 340  # The least width of a chart, where several stand side by side.


def colours(count: int) -> list[str]:
    return list(islice(cycle(PALETTE), count))


def distinct(labels: Sequence[str]) -> list[Series]:
    """A series for each label. When the colours run out, the dashes change."""
    dashes = (dash for dash in cycle(DASHES) for _ in PALETTE)
    return list(map(Series, labels, colours(len(labels)), dashes))


def trace(series: Series, x: Iterable[float], y: Iterable[float], mode: str, **options: Any) -> Options:
    return {
        "x": rounded(x),
        "y": rounded(y),
        "mode": mode,
        "legendgroup": series.label,
        "line": {"color": series.colour, "dash": series.dash, "width": 1 if series.colour == GREY else 2},
        "marker": {"color": series.colour, "size": 6},
        # The user's text never goes into the template, where plotly would expand `%{...}` in it.
        "meta": hover_text(series.label),
        "hovertemplate": "%{meta}<br><b>%{y}</b> at %{x}<extra></extra>",
    } | options


def captioned(texts: Iterable[str]) -> Options:
    """The options of a trace whose points each show a text of their own under the pointer."""
    return {"hovertext": list(map(hover_text, texts)), "hovertemplate": "%{hovertext}<extra></extra>"}


def axis(title: str, *options: Options) -> Options:
    return {"title": {"text": escaped(title), "standoff": 10}} | {
        name: value for o in options for name, value in o.items()
    }


def labelled_ticks(labels: dict[float, str]) -> Options:
    return {"tickvals": list(labels), "ticktext": list(map(escaped, labels.values()))}


def fitted(values: Sequence[float], log_ratio: float) -> Options:
    """An axis that reaches no further than these values need, so that any others run off it."""
    low, high = min(values), max(values)
    if not spans_decades(values, log_ratio):
        margin = 0.07 * (high - low) or 0.1 * abs(high) or 1
        return {"range": [low - margin, high + margin]}
    low, high = math.log10(low), math.log10(high)
    margin = 0.07 * (high - low)
    # Plotly's own ticks on a log axis lie on one another.
    decades = range(math.floor(low), math.ceil(high) + 1, math.ceil((high - low) / 7))
    ticks = [
        digit * 10.0**decade for decade in decades for digit in ((1, 2, 5) if high - low < 2.5 else (1,))
    ]
    return {"type": "log", "range": [low - margin, high + margin], "tickvals": rounded(ticks)}


def widened(values: Sequence[float]) -> list[float]:
    """For speeds and sizes, where a wobble of one per cent should not fill the chart."""
    return [*values, 0.95 * max(values) or 1]


def apart(
    labels: dict[float, str], least_gap: float, place: Callable[[float], float] = float
) -> dict[float, str]:
    """The labels that have room, with both ends among them. The gap is a share of the axis."""
    first, *others = sorted(labels)
    kept = [first]
    for position in [*others[-1:], *others[:-1]]:
        gap = min(abs(place(position) - place(taken)) for taken in kept)
        if gap >= least_gap * (place(others[-1]) - place(first)):
            kept.append(position)
    return {position: labels[position] for position in sorted(kept)}


def spans_decades(values: Sequence[float], ratio: float) -> bool:
    return min(values) > 0 and max(values) / min(values) >= ratio


def rounded(values: Iterable[float]) -> list[float | None]:
    """Seven digits are all that a float32 holds, and they keep the page small."""
    return [float(f"{value:.7g}") if math.isfinite(value) else None for value in values]


def escaped(text: str) -> str:
    """Plotly reads tags such as <a href> in its labels, and decodes these entities."""
    return html.escape(text, quote=False)


def hover_text(text: str) -> str:
    wrapped = (textwrap.wrap(line, _HOVER_LINE_LENGTH, break_on_hyphens=False) for line in text.splitlines())
    return "<br>".join(escaped(part) for parts in wrapped for part in parts)


def shortened(text: str, max_length: int) -> str:
    """Cuts out the middle, because paths usually differ at their ends."""
    return (
        text
        if len(text) <= max_length
        else f"{text[: max_length // 2]}…{text[-(max_length - max_length // 2 - 1) :]}"
    )
