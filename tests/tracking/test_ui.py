"""`python -m runner ui`: the real MLflow, in a real browser."""

import signal
from contextlib import contextmanager
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support import command, small, start, stored_results
from tests.support.browser import open_page
from tests.sweep.test_sweeps import is_running, wait_until


@contextmanager
def ui(folder):
    with start(folder, "ui", "--no-browser") as process:
        try:
            link = next(line for line in process.stdout if line.startswith("http")).strip()
            servers = psutil.Process(process.pid).children(recursive=True)
            yield link, servers
        finally:
            process.send_signal(signal.SIGINT)
            process.wait(60)
    assert process.returncode == 0
    wait_until(lambda: not any(map(is_running, servers)))


@pytest.mark.slow
def test_the_printed_link_shows_the_latest_sweeps_runs_side_by_side(tmp_path):
    pytest.importorskip("playwright")
    command(tmp_path, *small("seed=7,8"))
    before = set(tmp_path.glob("outputs/*/sweep.json"))
    done = command(tmp_path, *small("epochs=3"), "-m", "batch=8,16,32")
    with ui(tmp_path) as (link, servers), open_page(width=2000) as page:
        assert link == done.stdout.splitlines()[-1]
        assert len(servers) <= 2
        listening = [c for server in servers for c in server.net_connections() if c.status == "LISTEN"]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}

        page.goto(link)
        cells = page.locator('.ag-cell[col-id*="samples_per_second"]')
        cells.nth(2).wait_for(timeout=120_000)
        for file in before:
            file.unlink()
        speeds = [result["metrics"]["samples_per_second"] for result in stored_results(tmp_path)]
        assert [float(text) for text in cells.all_inner_texts()] == pytest.approx(speeds, rel=1e-4)
        assert page.locator('.ag-cell[col-id*="batch"]').all_inner_texts() == ["8", "16", "32"]
        assert {urlsplit(url).hostname for url in page.requested if url.startswith("http")} == {"127.0.0.1"}
