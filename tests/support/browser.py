"""Headless Chromium. Import the `page` fixture into a test module, and mark its tests slow."""

import shutil
from contextlib import contextmanager

import pytest

_STAY_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@contextmanager
def open_page(width=1200, height=900):
    """A Playwright page. Its `requested` lists every URL asked for, and its `errors` what went wrong."""
    api = pytest.importorskip("playwright.sync_api")
    executable = shutil.which("chromium")
    if executable is None:
        pytest.skip("needs chromium on PATH")
    with (
        api.sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=_STAY_OFFLINE) as browser,
    ):
        page = browser.new_page(viewport={"width": width, "height": height})
        page.requested, page.errors = [], []
        page.on("request", lambda request: page.requested.append(request.url))
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
        yield page


@pytest.fixture
def page():
    with open_page() as opened:
        yield opened
