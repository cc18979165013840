"""The architecture page's examples work as they are written."""

import inspect

import torch

from runner import devices
from runner.backends.base import Backend
from tests.docs.pages import ROOT, nodes, parsed, text_of

PAGE = ROOT / "docs/architecture.md"
FILES = {
    text_of(block.previous_sibling).removesuffix(":"): block.content
    for block in nodes(parsed(PAGE), "fence")
    if block.info in ("python", "yaml")
}


def test_the_device_is_complete_and_found_by_its_name(tmp_path, monkeypatch):
    (tmp_path / "xpu.py").write_text(FILES["runner/devices/xpu.py"])
    monkeypatch.setattr(devices, "__path__", [*devices.__path__, str(tmp_path)])
    monkeypatch.setattr(torch.xpu, "is_available", lambda: False)
    assert devices.why_missing("xpu") == "torch finds no Intel GPU."
    assert not inspect.isabstract(devices.xpu.Xpu)
    assert devices.why_missing("base") == "There is no device called base."


def test_the_page_names_every_method_that_a_backend_must_write():
    assert [name for name in Backend.__abstractmethods__ if f"`{name}(" not in PAGE.read_text()] == []
