"""`python -m runner ui`: the real MLflow, in a real browser at a laptop's width."""

import shutil
import signal
from contextlib import chdir
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest

from runner.sweep import recovery
from runner.tracking.links import link_to_comparison, link_to_sweep
from tests.support import is_running, start, wait_until
from tests.support.browser import new_page, open_browser
from tests.support.servers import MlflowServer
from tests.tracking import sweeps

pytestmark = pytest.mark.slow

WIDTH = 1280
SPEED = "metrics.`samples_per_second`"
NAME = "attributes.`Run Name`"
# The columns that lie wholly within the table's visible part, from left to right, with their cells.
READ_TABLE = """() => {
  const right = document.querySelector(".ag-root").getBoundingClientRect().right, columns = {};
  const box = (cell) => cell.getBoundingClientRect();
  const cells = [...document.querySelectorAll(".ag-cell")].filter((cell) => box(cell).right <= right + 1);
  for (const cell of cells.sort((a, b) => box(a).left - box(b).left || box(a).top - box(b).top)) {
    const text = cell.innerText.replace(/^#[0-9a-f]{6}/, "");  // A name begins with its colour, unseen.
    (columns[cell.getAttribute("col-id")] ??= []).push(text.replace(/\\s+/g, " ").trim());
  }
  return Object.entries(columns).slice(1);  // The first has the tick boxes.
}"""


def table(page, rows):
    """Waits until the table has so many rows."""
    page.wait_for_function(
        "rows => document.querySelectorAll('.ag-cell[col-id*=samples_per_second]').length == rows", arg=rows
    )
    # The columns take their widths last, and then slide into place.
    page.wait_for_function("document.querySelector('[col-id=runDateAndNestInfo]').offsetWidth < 50")
    page.wait_for_function("!document.querySelector('.ag-root').getAnimations({subtree: true}).length")
    return dict(page.evaluate(READ_TABLE))


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


def open_page(browser):
    page = new_page(browser, WIDTH, 1000)
    page.set_default_timeout(120_000)
    return page


@pytest.fixture(scope="module")
def ui(tmp_path_factory, empty_database, browser):
    """`ui A B`, where B was run on a GPU elsewhere, and tracked on a server in another experiment."""
    project = tmp_path_factory.mktemp("ui")
    shutil.copytree(empty_database.parent, project / "outputs")
    here = sweeps.rates(project / "outputs/a")
    elsewhere = {"experiment": "gpu", "experiment_id": "77", "tracking_uri": "https://team.invalid"}
    copied = sweeps.repeats(project / "copies/b", **elsewhere)
    with start(project, "ui", "a", "copies/b", "--no-browser") as process, chdir(project):
        try:
            link = next(line for line in process.stdout if line.startswith("http")).strip()
            servers = psutil.Process(process.pid).children(recursive=True)
            assert copied.read().experiment_id == "77"
            links = {"rates": link_to_sweep(here.read()).url, "both": link_to_comparison([here, copied]).url}
            yield SimpleNamespace(printed=link, servers=servers, page=open_page(browser), **links)
        finally:
            process.send_signal(signal.SIGINT)
            process.wait(60)
    assert process.returncode == 0
    wait_until(lambda: not any(map(is_running, servers)))


def test_the_table_shows_every_trial_and_survives_sorting_reload_and_back(ui):
    page = ui.page
    page.goto(ui.rates)
    shown = table(page, 12)
    assert list(shown)[2:] == [
        *("params.`lr`", "params.`batch`", SPEED, "metrics.`peak_memory_mb`"),
        *("metrics.`val_accuracy`", "tags.`outcome`"),
    ]
    assert shown[SPEED] == [*map(str, range(1000, 2000, 100)), "5000", "-"]

    page.get_by_text("samples_per_second", exact=True).click()
    page.wait_for_function(
        "document.querySelector('[row-index=\"0\"] [col-id*=samples_per]')?.innerText == 5000"
    )
    shown = table(page, 12)
    assert (shown[NAME][0], shown["tags.`outcome`"][0]) == ("⚠ lr=1e-08 batch=256", "learned nothing")
    assert (shown[NAME][-1][0], shown["tags.`outcome`"][-1]) == ("⚠", "diverged")
    page.reload()
    assert table(page, 12) == shown

    page.get_by_role("link", name="lr=0.1 batch=16", exact=True).click()
    page.get_by_role("link", name="Model registry").wait_for()  # The pages for traces lack it.
    page.get_by_role("link", name="The report of this sweep").wait_for()
    page.screenshot(path="/tmp/scratch/mlflow/run.png")
    page.go_back()
    assert table(page, 12) == shown

    listening = [c for server in ui.servers for c in server.net_connections() if c.status == "LISTEN"]
    assert (len(ui.servers), {connection.laddr.ip for connection in listening}) == (2, {"127.0.0.1"})
    assert {urlsplit(url).hostname for url in page.requested if url.startswith("http")} == {"127.0.0.1"}


def test_the_first_chart_has_every_loss_and_is_not_flattened_by_one_that_diverged(ui):
    page = ui.page
    page.goto(f"{ui.rates}&compareRunsMode=CHART")
    chart = "document.querySelector('.js-plotly-plot')"
    # Each curve has a translucent twin, for smoothing.
    drawn = f"{chart}?.data?.filter((curve) => curve.y?.length && curve.marker.color.length == 7)"
    page.wait_for_function(f"{drawn}?.length == 12")
    curves = page.evaluate(f"{drawn}.map((curve) => [curve.marker.color, curve.y])")
    low, high = page.evaluate(f"{chart}.layout.yaxis.range")
    assert len({colour for colour, _ in curves}) == 12
    *sound, diverged = sorted((losses for _, losses in curves), key=max)
    assert diverged[-1] == 1.5e26
    assert -1 < low < min(map(min, sound)) < max(map(max, sound)) < high < 3


def test_sweeps_from_two_machines_share_a_view_with_means_of_their_repeats(ui):
    page = ui.page
    page.set_viewport_size({"width": WIDTH, "height": 1500})
    page.goto(ui.both)
    shown = table(page, 2 * 12 + 9)
    assert list(zip(shown[NAME], shown[SPEED], strict=True))[-9:] == [
        ("Group: batch=8 (b, NVIDIA H100 80GB HBM3) 3", "300 (average)"),
        *[("batch=8 #0", "100"), ("batch=8 #2", "200"), ("batch=8 #4", "600")],
        ("Group: batch=16 (b, NVIDIA H100 80GB HBM3) 2", "450 (average)"),
        *[("batch=16 #1", "400"), ("batch=16 #3", "500")],
        ("Group: ⚠ batch=16 (oom) (b, NVIDIA H100 80GB HBM3) 1", "- (average)"),
        ("⚠ batch=16 #5", "-"),
    ]
    page.goto(ui.printed)
    assert table(page, 2 * 12 + 9) == shown


@pytest.mark.long
def test_on_a_teams_server_one_click_keeps_the_view(browser, empty_database, run, tmp_path):
    server = MlflowServer(f"sqlite:///{shutil.copy(empty_database, tmp_path)}", tmp_path)
    try:
        server.start()
        folders = [
            sweeps.repeats(tmp_path / "outputs" / name, experiment=name, tracking_uri=server.uri)
            for name in "ab"
        ]
        for folder in folders:
            recovery.sync(folder, server.uri)
        page = open_page(browser)
        page.set_viewport_size({"width": 1700, "height": 1100})  # MLflow's assistant takes a quarter.
        status, printed = run("ui", "a", "--no-browser")
        assert (status, "Override saved view" in printed) == (0, True)
        page.goto(link := printed.split()[-1])
        assert table(page, 9)[SPEED][0] == "300 (average)"

        # This is MLflow's own behaviour. If it changes, keep_view.js and the advice can go.
        page.reload()
        page.get_by_role("link", name="batch=8 #0").wait_for()
        assert not page.locator(".ag-cell[col-id*=samples_per_second]").count()

        page.goto("about:blank")
        page.goto(link)
        page.get_by_role("button", name="Override saved view").click()
        page.reload()
        assert table(page, 9)["metrics.`val_rmse`"][0] == "52 (average)"
        page.get_by_role("link", name="batch=8 #0").click()
        page.get_by_role("link", name="The report of this sweep").wait_for()
        page.go_back()
        assert table(page, 9)[SPEED][0] == "300 (average)"

        status, printed = run("ui", "a", "b", "--no-browser")
        assert printed.split()[-1] == link_to_comparison(folders).url
        page.goto(printed.split()[-1])
        assert table(page, 18)[SPEED].count("300 (average)") == 2
        assert not (tmp_path / "outputs/mlflow.db").exists()
    finally:
        server.kill()
