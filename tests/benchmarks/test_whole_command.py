import importlib.util

import pytest
import torch

from benchmarks import product, whole_command
from benchmarks.scripts import parts
from runner.data import builtin
from tests.support import require


def test_the_scripts_train_runners_model_on_runners_data(train):
    ours, theirs = train("steps=1").weights, parts.build("mlp", 0).state_dict()
    assert [weight.shape for weight in ours.values()] == [weight.shape for weight in theirs.values()]
    digits = builtin.digits()
    for split, (images, labels) in zip((digits.train, digits.val), parts.digits(), strict=True):
        assert torch.equal(split.labels, labels)
        torch.testing.assert_close((split.pixels / 255 - 0.305) / 0.315, images, atol=0.01, rtol=0)


def test_a_further_trial_is_the_slope_between_two_sweeps(monkeypatch, capsys):
    costs = {"runner": (5, 0.5), "floor": (4, 0.25), "lightning": (8, 2)}

    def run(contender, sweep, device):
        start, each = costs[contender]
        results = [{"metrics": {"train_seconds": 0.2, "eval_seconds": 0.1}}] * sweep.seeds
        return product.Run(start + each * sweep.seeds, results, 0)

    monkeypatch.setattr(whole_command, "run", run)
    whole_command.report("cpu", list(costs), (2, 6), rounds=1)
    shown = " ".join(capsys.readouterr().out.split())
    assert "| 6 short trials | 8 | 5.5 (0.69x) | 20 (2.50x) |" in shown
    assert "| each further trial | 0.5 | 0.25 (0.50x) | 2 (4.00x) |" in shown
    assert "for 0.30 s, and takes 0.20 s more" in shown


def test_a_rival_that_skips_a_trial_stops_the_benchmark(monkeypatch):
    monkeypatch.setattr(product, "run", lambda *_, **__: product.Run(1, [], 0, "accuracy 0.9"))
    with pytest.raises(SystemExit, match="did not train every trial"):
        whole_command.run("floor", whole_command.Sweep("mlp", 1, seeds=2), "cpu")


@pytest.mark.long
@pytest.mark.parametrize("rival", whole_command.RIVALS)
def test_each_rival_learns_in_every_trial(rival):
    require(importlib.util.find_spec("lightning"), "lightning")
    assert (
        whole_command.run(rival, whole_command.Sweep("mlp", 1, seeds=2), "cpu").shown.count("accuracy 0.")
        == 2
    )
