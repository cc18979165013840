"""The report in a real browser."""

import pytest

from runner.analysis.report.page import write_report
from tests.support.browser import new_page, open_browser
from tests.support.stored import HOSTILE, PETS, compared, grid, hostile, profile, store, training, trial

pytestmark = pytest.mark.slow

SWEEPS = {
    "1 trial": lambda path: store(path, [trial(events=training(), confusion=PETS, profile=profile())]),
    "2 keys": lambda path: grid(path, {"device": ["cpu", "mps"], "batch": [16, 32, 64, 128]}, repeats=3),
    "3 keys": lambda path: grid(
        path, {"model": ["a", "b"], "precision": ["fp32", "bf16"], "batch": [8, 16]}, 2
    ),
    "3 words": lambda path: grid(
        path,
        {"model": ["mlp", "mobilenet_v3_small"], "precision": ["fp32", "bf16"], "compile": [False, True]},
    ),
    "100 trials": lambda path: grid(
        path, {"lr": [n / 100 for n in range(10)], "batch": [2**n for n in range(10)]}
    ),
    "100 batches": lambda path: grid(path, {"batch": range(1, 101)}),
    "100 models": lambda path: grid(path, {"model": [f"network_{n}" for n in range(100)]}),
    "50 models by 2": lambda path: grid(
        path, {"model": [f"network_{n}" for n in range(50)], "batch": [8, 16]}
    ),
    "the user's text": hostile,
}

# Labels that are cut off by their chart's edge, or lie on one another.
UNREADABLE_LABELS = """() => [...document.querySelectorAll("svg")].flatMap(svg => {
    const box = element => element.getBoundingClientRect();
    const frame = box(svg), labels = [...svg.querySelectorAll("text")];
    const cut = a => a.left < frame.left || a.right > frame.right || a.top < frame.top;
    const meet = (a, b) =>
        a.left < b.right && b.left < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
    return labels
        .filter(a => cut(box(a)) || labels.some(b => a !== b && meet(box(a), box(b))))
        .map(label => label.textContent);
})"""


@pytest.fixture(scope="module")
def browser():
    with open_browser() as opened:
        yield opened


@pytest.fixture
def show(browser, tmp_path):
    page = new_page(browser)

    def show(name):
        comparison, file = compared(SWEEPS[name](tmp_path / "sweep")), tmp_path / "alone.html"
        write_report(comparison, file)
        page.goto(file.as_uri(), wait_until="networkidle")
        return page, comparison

    yield show
    page.close()


@pytest.mark.parametrize("name", SWEEPS)
def test_it_opens_offline_and_is_readable(show, name):
    opened, comparison = show(name)
    assert (opened.requested, opened.errors) == ([opened.url], [])
    assert opened.locator("#results tbody tr").count() == len(comparison.rows)
    assert opened.locator("svg").count() >= 5
    assert opened.evaluate(UNREADABLE_LABELS) == []
    assert opened.evaluate("document.body.scrollHeight") < 6000
    for width in (1200, 390):
        opened.set_viewport_size({"width": width, "height": 900})
        assert opened.evaluate("document.documentElement.scrollWidth") <= width


def test_the_users_text_is_shown_and_not_run(show):
    opened, _ = show("the user's text")
    assert opened.locator("script, img").count() == 0
    assert HOSTILE in opened.locator("#settings svg text").all_text_contents()
    assert HOSTILE in opened.locator("#results td").all_inner_texts()
