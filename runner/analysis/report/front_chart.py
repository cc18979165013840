"""Speed against memory, for the settings that `tune` tried."""

from runner.analysis.comparison import Comparison, Row
from runner.analysis.report import drawing
from runner.analysis.report.drawing import Panel
from runner.records.tuning import Tuning

_COLOURS = {"best": drawing.PALETTE[5], "front": drawing.PALETTE[0], None: drawing.GREY}
_LEGEND = {"best": "recommended", "front": "on the front", None: "beaten, or run again"}


def front_chart(comparison: Comparison, tuning: Tuning) -> Panel:
    points: dict[int, tuple[float, float]] = {
        row.trials[0].number: point for row in comparison.rows if (point := _point(row))
    }
    if not points:
        return Panel()
    axes = drawing.new_axes()
    if front := [points[number] for number in tuning.front if number in points]:
        axes.step(*zip(*front, strict=True), where="post", color=_COLOURS["front"], lw=1)
    for number, point in points.items():
        place = tuning.place(number)
        axes.plot(
            *point, "o", color=_COLOURS[place], ms=7 if place == "best" else 4.5, zorder=3 if place else 2
        )
        if place:
            axes.annotate(f"#{number}", point, (0, 6), textcoords="offset points", ha="center")
    sizes, speeds = zip(*points.values(), strict=True)
    axes.set(xlim=(0, 1.1 * max(sizes) or 1), ylim=(0, 1.15 * max(speeds)), xlabel="peak memory")
    axes.grid(axis="y")
    drawing.set_ticks(axes.xaxis, drawing.short_bytes, max_ticks=5)
    drawing.set_ticks(axes.yaxis, drawing.short_number)
    legend = [(text, _COLOURS[place]) for place, text in _LEGEND.items()]
    return Panel([drawing.finish("Samples per second against memory", axes)], legend)


def _point(row: Row) -> tuple[float, float] | None:
    memory = row.metric("peak_memory_bytes")
    return (memory.mean, row.speed.mean) if memory and row.speed else None
