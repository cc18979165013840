"""The project's own checks: the GitHub workflow, and the rule that CI skips no test for want of a tool."""

import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import yaml

from tests.conftest import _fail_in_ci_if_a_tool_is_missing
from tests.support import ROOT, require

WORKFLOW = ROOT / ".github/workflows/readme.yml"


def test_the_workflow_passes_actionlint():
    require(shutil.which("actionlint"), "actionlint")
    done = subprocess.run(["actionlint", WORKFLOW], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_workflow_runs_the_readmes_commands_on_linux_and_macos():
    (job,) = yaml.safe_load(WORKFLOW.read_text())["jobs"].values()
    first_block = re.search(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    commands = re.findall(r"^make [\w-]+", first_block, re.MULTILINE)
    assert [step["run"] for step in job["steps"] if "run" in step] == commands
    assert job["strategy"]["matrix"]["os"] == ["ubuntu-latest", "macos-15"]


@pytest.mark.parametrize(
    ("reason", "in_ci"),
    [
        ("could not import 'timm': No module named 'timm'", "failed"),
        ("needs `make tensorflow`", "failed"),
        ("needs two CUDA GPUs", "skipped"),
        ("fp32 on the CPU is the reference", "skipped"),
    ],
)
def test_in_ci_a_missing_tool_fails_the_test(monkeypatch, reason, in_ci):
    def outcome():
        report = SimpleNamespace(skipped=True, outcome="skipped", longrepr=("", 1, f"Skipped: {reason}"))
        return _fail_in_ci_if_a_tool_is_missing(report).outcome

    monkeypatch.delenv("RUNNER_CI", raising=False)
    assert outcome() == "skipped"
    monkeypatch.setenv("RUNNER_CI", "1")
    assert outcome() == in_ci
