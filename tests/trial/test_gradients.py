"""The logged gradient norm, and what a hook sees and may do between backward and the optimizer."""

import pytest
import torch
from torch import nn

from runner.analysis.comparison import compare
from runner.analysis.report.trial_charts import curve_charts
from runner.analysis.stored import read_sweep
from runner.records.outputs import SweepFolder
from tests.support import custom, stored
from tests.support.custom import use

PLAIN = (*use("dataset", "points"), *use("model", "linear"), "shuffle=false", "scheduler=constant")
SGD = (*PLAIN, *use("optimizer", "torch.optim.SGD"), "lr=0.1")
WHOLE = len(custom.X)
SEEN = []


class Halving:
    def after_backward(self, trial):
        gradients = [parameter.grad for parameter in trial.model.parameters()]
        SEEN.append(torch.cat([gradient.flatten() for gradient in gradients]).norm().item())
        for gradient in gradients:
            gradient.mul_(0.5)


def plain_norms(steps, lr=0.1, clip=float("inf")):
    torch.manual_seed(0)
    model = custom.linear(custom.X[0].numel(), int(custom.Y.max()) + 1)
    optimizer, norms = torch.optim.SGD(model.parameters(), lr), {}
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(custom.X), custom.Y).backward()
        norms[step] = nn.utils.clip_grad_norm_(model.parameters(), clip).item()
        optimizer.step()
    return norms


@pytest.mark.parametrize(
    ("overrides", "tolerance"),
    [
        ((f"batch={WHOLE}",), 1e-4),
        ((f"batch={WHOLE // 2}", "accumulation=2"), 1e-4),
        ((f"batch={WHOLE}", "precision=fp16"), 1e-2),
    ],
)
def test_the_norm_is_that_of_a_plain_loop(train, device, overrides, tolerance):
    trained = train(*SGD, "steps=5", "log_every=1", f"device={device}", *overrides)
    assert trained.norms == pytest.approx(plain_norms(5), rel=tolerance)


def test_it_is_taken_before_clipping_and_at_every_point(train):
    norms = train(*SGD, f"batch={WHOLE}", "steps=5", "clip=0.01").norms
    assert norms == pytest.approx(plain_norms(5, clip=0.01), rel=1e-4)
    assert min(norms.values()) > 0.01


def test_by_default_few_steps_measure_it_and_none_learns_differently(train, device):
    common = (*SGD, f"batch={WHOLE}", "steps=34", "eval_every=34", f"device={device}")
    rarely, always = train(*common), train(*common, "log_every=1")
    assert rarely.norms == {step: always.norms[step] for step in (1, 16, 32)}
    torch.testing.assert_close(rarely.weights, always.weights, rtol=0, atol=0)


def test_with_a_closure_it_is_that_from_before_the_update(train):
    norms = train(*PLAIN, "optimizer=lbfgs", f"batch={WHOLE}", "steps=1").norms
    assert norms == pytest.approx(plain_norms(1), rel=1e-4)


def test_a_hook_sees_the_whole_unscaled_gradient_and_may_change_it(train, device):
    SEEN.clear()
    settings = (f"batch={WHOLE // 2}", "accumulation=2", "precision=fp16", "steps=5", f"device={device}")
    trained = train(*SGD, *settings, f"+hooks.mine._target_={__name__}.Halving")
    assert pytest.approx(list(plain_norms(5, lr=0.05).values()), rel=1e-2) == SEEN
    assert not trained.result.applied.speedups["cuda_graph"]


def test_the_report_draws_it(train, tmp_path):
    trained = train(*SGD, f"batch={WHOLE}", "steps=3", "log_every=1")
    stored.store(tmp_path / "sweep", [stored.trial(events=trained.folder.read_history())])
    charts = curve_charts(compare([read_sweep(SweepFolder(tmp_path / "sweep"))])).charts
    (chart,) = (chart for chart in charts if chart.title.startswith("Gradient norm"))
    assert chart.traces[0]["y"] == pytest.approx(list(plain_norms(3).values()), rel=1e-4)
