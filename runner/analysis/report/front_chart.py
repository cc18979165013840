"""Speed against memory, for the settings that `tune` tried."""

from runner.analysis import columns
from runner.analysis.comparison import Comparison
from runner.analysis.report import drawing, standing
from runner.analysis.report.drawing import Chart, Panel, Series
from runner.records.tuning import Tuning

_SERIES = {
    "best": Series("recommended", drawing.PALETTE[5]),
    "front": Series("on the front", drawing.PALETTE[0]),
    None: Series("beaten, or run again", drawing.GREY),
}


def front_chart(comparison: Comparison, tuning: Tuning) -> Panel:
    points, captions = {}, {}
    for row in comparison.rows:
        if row.speed and (memory := row.metric(columns.MEMORY.metric)):
            number, figures = row.trials[0].number, f"{columns.SPEED.text(row)} in {columns.MEMORY.text(row)}"
            points[number] = memory.mean, row.speed.mean
            captions[number] = f"{standing.title(comparison, row)}\n{figures}"
    if not points:
        return Panel()

    def plot(series: Series, numbers: list[int], mode: str) -> drawing.Options:
        sizes, speeds = ([points[number][axis] for number in numbers] for axis in (0, 1))
        return drawing.trace(
            series, sizes, speeds, mode, **drawing.captioned(map(captions.__getitem__, numbers))
        )

    steps = plot(_SERIES["front"], [number for number in tuning.front if number in points], "lines")
    steps["line"] |= {"shape": "hv", "width": 1}
    traces = [steps]
    for place, series in reversed(_SERIES.items()):
        numbers = [number for number in points if tuning.place(number) == place]
        dots = plot(series, numbers, "markers+text" if place else "markers")
        dots["marker"]["size"] = 11 if place == "best" else 7
        traces.append(
            dots | {"text": [f"#{n}" for n in numbers], "textposition": "top center", "cliponaxis": False}
        )
    from_zero = {"rangemode": "tozero"}
    axes = {
        "xaxis": drawing.axis("peak memory", drawing.BYTES, from_zero),
        "yaxis": drawing.COUNT | from_zero,
    }
    return Panel([Chart("Samples per second against memory", traces, axes)], list(_SERIES.values()), 560)
