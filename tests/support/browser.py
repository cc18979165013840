"""Headless Chromium. Mark the tests that use it slow."""

import importlib.util
import shutil
from contextlib import contextmanager

from tests.support import require

_STAY_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@contextmanager
def open_browser():
    executable = shutil.which("chromium")
    require(executable, "chromium on PATH")
    require(importlib.util.find_spec("playwright"), "playwright")
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=_STAY_OFFLINE) as browser,
    ):
        yield browser


def new_page(browser, width=1200, height=900):
    """A Playwright page. Its `requested` lists every URL asked for, and its `errors` what went wrong."""
    page = browser.new_page(viewport={"width": width, "height": height})
    page.requested, page.errors = [], []
    page.on("request", lambda request: page.requested.append(request.url))
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
    return page


@contextmanager
def open_page(width=1200, height=900):
    with open_browser() as browser:
        yield new_page(browser, width, height)
