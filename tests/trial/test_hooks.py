"""The user's hooks. The example in docs/hooks.md is run as it stands."""

import re

import pytest

from tests.support import ROOT, command, mlflow_runs, small, sweep_folder

CALLS = []


class Recorder:
    def __getattr__(self, moment):
        return lambda trial: CALLS.append((moment, trial.steps, trial.epochs, trial.score is not None))


def test_hooks_are_called_in_order_at_every_step(train, device):
    CALLS.clear()
    train("+hooks.mine._target_=tests.trial.test_hooks.Recorder", "batch=100", "steps=5", f"device={device}")
    assert [call[1] for call in CALLS if call[0] == "after_backward"] == [0, 1, 2, 3, 4]
    assert [call[0] for call in CALLS[:3]] == ["start", "after_backward", "step"]
    assert [
        ("start", 0, 0, False),
        *[("step", 1, 0, False), ("step", 2, 0, False), ("epoch", 2, 1, True)],
        *[("step", 3, 1, True), ("step", 4, 1, True), ("epoch", 4, 2, True)],
        *[("step", 5, 2, True), ("end", 5, 2, True)],
    ] == [call for call in CALLS if call[0] != "after_backward"]


def test_a_hook_with_no_known_method_is_explained(train):
    assert "needs a method: start, after" in train("+hooks.mine._target_=collections.Counter").result.reason


@pytest.mark.slow
def test_the_documented_example(tmp_path):
    page = (ROOT / "docs/hooks.md").read_text()
    for name, content in re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    (arguments,) = re.findall(r"^python -m runner (.*)", page, re.MULTILINE)
    done = command(tmp_path, *small(*arguments.split()))
    assert done.returncode == 0, done.stdout + done.stderr
    client, (run,) = mlflow_runs(tmp_path)
    assert [point.step for point in client.get_metric_history(run.info.run_id, "hook/weight_norm")] == [4, 8]
    assert client.get_metric_history(run.info.run_id, "train/gradient_norm")
    assert sorted(file.name for file in sweep_folder(tmp_path).glob("0/epoch*")) == ["epoch2.pt"]
