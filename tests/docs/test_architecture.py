"""The architecture page's examples work as they are written."""

import inspect
import shlex

import pytest
import torch

from runner import devices
from runner.backends.base import Backend
from runner.tasks import Task
from tests.docs.pages import ROOT, nodes, parsed, text_of
from tests.support import command, mlflow_runs, stored_results

PAGE = ROOT / "docs/architecture.md"
BLOCKS = nodes(parsed(PAGE), "fence")
FILES = {
    text_of(block.previous_sibling).removesuffix(":"): block.content
    for block in nodes(parsed(PAGE), "fence")
    if block.info in ("python", "yaml")
}


@pytest.mark.slow
def test_the_task_and_its_data_give_a_sweep_that_learns(tmp_path):
    for name, content in FILES.items():
        if not name.startswith("runner/"):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
    (line,) = [block.content for block in BLOCKS if block.content.startswith("python -m runner")]
    done = command(tmp_path, *shlex.split(line)[3:], "device=cpu")
    assert (done.returncode, "mae" in done.stdout) == (0, True), done.stdout + done.stderr
    results = stored_results(tmp_path)
    assert [(result["task"], result["learned"]) for result in results] == [("regression", True)] * 2
    logged = mlflow_runs(tmp_path)[1][0].data.metrics["val_mae"]
    assert logged == pytest.approx(results[0]["scores"]["val"]["mae"], rel=1e-4)


def test_the_device_is_complete_and_found_by_its_name(tmp_path, monkeypatch):
    (tmp_path / "xpu.py").write_text(FILES["runner/devices/xpu.py"])
    monkeypatch.setattr(devices, "__path__", [*devices.__path__, str(tmp_path)])
    monkeypatch.setattr(torch.xpu, "is_available", lambda: False)
    assert devices.why_missing("xpu") == "torch finds no Intel GPU."
    assert not inspect.isabstract(devices.xpu.Xpu)
    assert devices.why_missing("base") == "There is no device called base."


@pytest.mark.parametrize("interface", [Task, Backend])
def test_the_page_names_every_method_that_must_be_written(interface):
    assert [name for name in interface.__abstractmethods__ if f"`{name}(" not in PAGE.read_text()] == []
