"""The report in a real browser, which has no WebGL."""

import html

import pytest

from runner.analysis.report.page import write_report
from tests.analysis.shown_sweeps import LABEL, SCRIPT, SWEEPS
from tests.support.browser import new_page, open_browser
from tests.support.stored import HOSTILE

ALL_DRAWN = """() => [...document.querySelectorAll(".chart")]
    .every(chart => !chart.checkVisibility() || chart.layout?.width === chart.clientWidth)"""

# Labels that are cut off by their chart's edge, or lie on one another.
UNREADABLE_LABELS = """() => [...document.querySelectorAll(".chart")].flatMap(chart => {
    const frame = chart.getBoundingClientRect();
    const labels = [...chart.querySelectorAll("text")].filter(label => label.textContent)
        .map(label => Object.assign(label.getBoundingClientRect(), { text: label.textContent }));
    const cut = a => a.left < frame.left - 1 || a.right > frame.right + 1 || a.top < frame.top - 1;
    const meet = (a, b) =>
        a.left < b.right && b.left < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
    return labels.filter(a => cut(a) || labels.some(b => a !== b && meet(a, b))).map(a => a.text);
})"""

# Words that a table breaks across lines.
BROKEN_WORDS = """() => [...document.querySelectorAll("#results :is(td, button, mark)")].flatMap(cell =>
    [...cell.childNodes].filter(node => node.nodeType === Node.TEXT_NODE).flatMap(node =>
        [...node.data.matchAll(/[\\w.]+/g)].filter(word => {
            const range = new Range();
            range.setStart(node, word.index);
            range.setEnd(node, word.index + word[0].length);
            return range.getClientRects().length > 1;
        }).map(word => word[0])))"""


@pytest.fixture(scope="module")
def browser():
    with open_browser() as opened:
        yield opened


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Gives a sweep's comparison and its page, which lies in a folder of its own."""
    made = {}

    def report(name):
        if name not in made:
            made[name] = (
                SWEEPS[name](tmp_path_factory.mktemp("sweep")),
                tmp_path_factory.mktemp("page") / "r.html",
            )
            write_report(*made[name])
        return made[name]

    return report


@pytest.fixture
def show(browser, report):
    page = new_page(browser)

    def show(name, width=1200, height=900):
        page.set_viewport_size({"width": width, "height": height})
        page.goto(report(name)[1].as_uri())
        return page

    yield show
    requests = [url for url in page.requested if not url.startswith("data:")]
    assert (len(requests), page.errors) == (1, [])
    page.close()


def drawn(page, title):
    """The chart under this title, once it has come into view."""
    figure = (
        page.locator("figure", has=page.get_by_text(title, exact=True)) if title else page.locator(".wide")
    )
    chart = figure.locator(".chart").first
    chart.scroll_into_view_if_needed()
    chart.locator(".main-svg").first.wait_for()
    return chart


def centre(element):
    box = element.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def column(page, number=2):
    return page.locator(f"#results td:nth-child({number})").all_inner_texts()


# CI tries these on a phone, which is the harder case. The tests below open most of the others.
IN_CI = ("repeats", "interrupted", "format 1", "several sweeps")
SIZES = [
    pytest.param(name, width, marks=pytest.mark.slow if name in IN_CI and width == 390 else pytest.mark.long)
    for name in SWEEPS
    for width in (390, 1200)
]


@pytest.mark.parametrize(("name", "width"), SIZES)
def test_it_opens_offline_and_is_readable(show, report, name, width):
    page = show(name, width, 14_000)  # So tall that every chart is in view.
    page.wait_for_function(ALL_DRAWN)
    assert page.locator("#results tbody tr").count() == len(report(name)[0].rows)
    assert page.locator(".chart:has(.trace, .hm)").count() >= (1 if name == "1000 classes" else 5)
    assert page.evaluate(UNREADABLE_LABELS) == []
    assert page.evaluate(BROKEN_WORDS) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")


@pytest.mark.slow
def test_tables_sort_by_value_and_marked_rows_never_lead(show):
    page = show("diverged")
    heading = page.locator("#results").get_by_role
    heading("button", name="samples/s").click()
    assert column(page) == ["0.01", "0.1", "0.001", "1e-8", "1000.0", "1e9"]
    page.keyboard.press("Enter")
    assert column(page) == ["0.001", "0.1", "0.01", "1000.0", "1e-8", "1e9"]
    for key in ("Tab", "Tab", "Space"):
        page.keyboard.press(key)
    assert page.locator("[aria-sort=descending]").inner_text() == "memory"
    assert column(page, 5)[:3] == ["2.00 GB", "400 MB", "30.0 MB"]
    assert page.locator("#results mark").all_inner_texts() == ["learned nothing"] * 2 + ["diverged"]
    heading("button", name="lr").click()
    assert column(page) == ["1e-8", "0.001", "0.01", "0.1", "1000.0", "1e9"]


@pytest.mark.slow
def test_curves_are_hovered_and_switched_off_and_follow_the_theme(show):
    page = show("diverged")
    chart, legend = drawn(page, "Training loss"), page.locator("#curves .legend")
    page.mouse.move(*centre(chart.locator(".trace").nth(2).locator(".point").last))
    assert chart.locator(".hovertext").text_content() == "#2 lr=0.010.2 at 30"

    def top():
        return chart.evaluate("chart => 10 ** chart.layout.yaxis.range[1]")

    legend.get_by_text("#2 lr=0.01").click()
    assert (chart.locator(".trace").count(), top() < 4) == (5, True)
    legend.get_by_text("none").click()
    legend.get_by_text("(diverged)").press("Enter")
    assert (chart.locator(".trace").count(), top() > 1.5e26) == (1, True)

    def brightness(element, style):
        colour = element.evaluate(f"element => getComputedStyle(element).{style}")
        return sum(map(int, colour.removeprefix("rgb(").removesuffix(")").split(","))) / 3

    label = chart.locator(".ytick text").first
    assert brightness(label, "fill") < 60 < 200 < brightness(page.locator("body"), "backgroundColor")
    page.emulate_media(color_scheme="dark")
    page.wait_for_function("chart => chart.layout.font.color !== '#1f2328'", arg=chart.element_handle())
    assert brightness(page.locator("body"), "backgroundColor") < 60 < 200 < brightness(label, "fill")


@pytest.mark.slow
def test_a_search_draws_only_what_is_in_view_and_its_lines_can_be_picked(show, report):
    page = show("200 trials")
    chart = drawn(page, None)
    assert page.locator("#curves .main-svg").count() == 0
    page.mouse.move(*centre(chart.locator(".trace").first.locator(".point").last))
    assert "(diverged)" in chart.locator(".hovertext").text_content()
    x, y = centre(chart.get_by_text("512", exact=True))
    page.mouse.move(x - 60, y + 12)
    page.mouse.down()
    page.mouse.move(x + 60, y - 12, steps=2)
    page.mouse.up()
    chart.locator(".left-out").first.wait_for(state="attached")
    others = [row for row in report("200 trials")[0].rows if row.settings["batch"] != 512]
    assert chart.locator(".left-out").count() == len(others)


@pytest.mark.slow
def test_the_users_text_is_shown_and_not_run(show):
    page = show("the user's text")
    chart = drawn(page, "Samples per second by model")
    page.mouse.move(*centre(chart.locator(".point").first))
    assert LABEL in chart.locator(".hovertext").text_content()
    assert page.locator("img, .chart a").count() == 0
    assert HOSTILE + SCRIPT in column(page)


@pytest.mark.slow
def test_it_works_in_a_sandboxed_frame_as_mlflow_shows_it(show, report, tmp_path):
    page, outer = show("a GPU"), tmp_path / "outer.html"
    inner = html.escape(report("a GPU")[1].read_text())
    outer.write_text(f'<iframe sandbox="allow-scripts" width="1000" height="3000" srcdoc="{inner}"></iframe>')
    page.requested.clear()
    page.goto(outer.as_uri())
    frame = page.frame_locator("iframe")
    frame.locator("#settings .trace").first.wait_for(state="attached")
    frame.locator("nav").get_by_text("Machine").click()
    frame.locator("#results").get_by_role("button", name="samples/s").click()
    assert frame.locator("#results td").first.inner_text() == "5"
