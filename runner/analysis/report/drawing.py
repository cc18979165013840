"""What all charts share: the style, the axes, and the conversion to inline SVG."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

# Okabe and Ito's palette, which stays distinct for colour-blind readers, without its yellow.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000")
LONG_PALETTE = (*PALETTE, "#6a3d9a", "#999933", "#882255")
GREY = "#b8bec6"

_WIDTH = 5.2  # All lengths here are in inches.
_STYLE: dict[Any, Any] = {
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9,
    "grid.color": "#e8eaed",
    "svg.fonttype": "none",  # Leave text to the browser, which has fonts for every script.
    "svg.hashsalt": "runner",
    "text.parse_math": False,  # A `$` in the user's text must not start a formula.
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}

Legend = list[tuple[str, str]]  # Pairs of a label and its colour.


@dataclass(frozen=True)
class Chart:
    title: str
    svg: Markup


@dataclass(frozen=True)
class Panel:
    """Charts that share a legend. The legend is HTML, because SVG cannot wrap long labels."""

    charts: list[Chart] = field(default_factory=list)
    legend: Legend = field(default_factory=list)


@contextmanager
def styled() -> Iterator[None]:
    """Applies the report's style, and ignores the user's matplotlibrc."""
    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)
    with matplotlib.rc_context(defaults | _STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield


def new_axes(height: float = 2.3, left: float = 0.65) -> Axes:
    """The margins are fixed, because a layout engine would draw everything twice."""
    bottom, top, right = 0.5, 0.12, 0.25
    whole = height + bottom + top
    box = (left / _WIDTH, bottom / whole, 1 - (left + right) / _WIDTH, height / whole)
    return Figure(figsize=(_WIDTH, whole)).add_axes(box)


def finish(title: str, axes: Axes) -> Chart:
    figure, text = axes.get_figure(), io.StringIO()
    assert isinstance(figure, Figure)
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    return Chart(title, Markup(svg[svg.index("<svg") :]))  # matplotlib has escaped the text inside.


def colours(count: int) -> list[str]:
    if count <= len(PALETTE):
        return list(PALETTE[:count])
    return [to_hex(matplotlib.colormaps["viridis"](0.92 * index / (count - 1))) for index in range(count)]


def spans_decades(values: Sequence[float], ratio: float) -> bool:
    return min(values) > 0 and max(values) / min(values) >= ratio


def set_ticks(
    axis: Axis, formatter: Callable[[float], str], integer: bool = False, max_ticks: int = 6
) -> None:
    """Call it after setting the scale and the limits."""
    if axis.get_scale() == "log":
        low, high = sorted(axis.get_view_interval())
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,), numticks=8))
    else:
        axis.set_major_locator(MaxNLocator(max_ticks, steps=[1, 2, 2.5, 5, 10], integer=integer))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: formatter(value)))


def short_number(value: float) -> str:
    for suffix, size in (("M", 1e6), ("k", 1e3)):
        if size <= abs(value) < 1e9:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"


def short_bytes(value: float) -> str:
    return f"{value / 1e9:.4g} GB" if value >= 1e9 else f"{value / 1e6:.4g} MB"


def shortened(text: str, max_length: int) -> str:
    """Cuts out the middle, because paths usually differ at their ends."""
    return (
        text
        if len(text) <= max_length
        else f"{text[: max_length // 2]}…{text[-(max_length - max_length // 2 - 1) :]}"
    )
