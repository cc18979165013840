"""The benchmarks run, and their rivals train what runner trains. No speed is asserted."""

import importlib.util
import time
from dataclasses import replace

import pytest

from benchmarks import bare_trial, kernels, product, throughput
from benchmarks.workloads import workloads
from runner.records.result import Environment, Metrics
from tests.support import require, spec_of

WORK = {work.name: work for device in ("cuda", "cpu") for work in workloads(device)}


@pytest.fixture
def lightning():
    require(importlib.util.find_spec("lightning"), "lightning")


@pytest.mark.parametrize("name", WORK)
def test_every_workload_is_a_valid_request(name):
    work = WORK[name]
    spec = spec_of(*work.overrides())
    assert (spec.model.name, spec.batch, spec.dataset.size) == (work.model, work.batch, work.size)


@pytest.mark.slow
@pytest.mark.usefixtures("lightning")
@pytest.mark.parametrize("work", {work.model: work for work in WORK.values()}.values(), ids=lambda w: w.model)
def test_the_rivals_model_is_runners(train, work):
    from benchmarks import rivals

    small = {"steps": 1, "batch": 2, "samples": 2, "size": 32}
    work = replace(work, device="cpu", precision="fp32", compile=False, **small)
    ours, theirs = train(*work.overrides(), "dataset.val_limit=2").weights, rivals.build(work).state_dict()
    assert {key: value.shape for key, value in theirs.items()} == {
        key: value.shape for key, value in ours.items()
    }


@pytest.mark.long
@pytest.mark.usefixtures("lightning")
def test_the_real_command_is_timed_beside_every_rival(capsys):
    every = ("textbook", "lightning", "limit", "eager")
    throughput.report([replace(WORK["mlp"], steps=30, samples=1280, rivals=every)], rounds=1)
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("| mlp"))
    assert row.count("x)") == len(every)


def test_rounds_give_each_contenders_median_and_extremes(capsys, monkeypatch):
    ours, theirs = iter([500, 700, 100]), iter([3000, 1000, 2000])

    def run(*_):
        metrics = Metrics(samples_per_second=next(ours)).model_dump()
        return product.Run(1, [{"metrics": metrics, "environment": Environment().model_dump()}], 0)

    monkeypatch.setattr(product, "run", run)
    monkeypatch.setattr(throughput, "in_fresh_process", lambda *_: next(theirs))
    throughput.report([WORK["mlp"].against(["limit", "eager"])], rounds=3)
    rows = [
        " ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line.startswith("| mlp")
    ]
    assert rows[:2] == ["| mlp | 500 | 2,000 (0.25x) |", "| mlp | 100 to 700 | 1,000 to 3,000 |"]


@pytest.mark.slow
@pytest.mark.usefixtures("lightning")
def test_the_phases_of_a_bare_trial_follow_each_other():
    started = time.perf_counter()
    seconds = bare_trial.seconds_by_phase("cpu")
    whole = time.perf_counter() - started
    assert list(seconds) == list(bare_trial.PHASES)
    assert min(seconds.values()) > 0
    assert sum(seconds.values()) <= whole


@pytest.mark.slow
@pytest.mark.usefixtures("lightning", "preloaded_command")
def test_the_kernel_table_shows_what_only_runner_does_and_adds_up(capsys, monkeypatch):
    monkeypatch.setattr(kernels, "_LISTED", 1000)
    kernels.report(replace(WORK["mlp"], steps=10, samples=5120))
    lines = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    rows = {name.strip(): [float(cell.replace(",", "")) for cell in cells] for name, *cells in lines[2:]}
    assert min(rows["aten::addmm"][:2]) > 0
    ours, limit, _ = rows["aten::index_select"]  # picking the batch
    assert ours > 0 == limit
    whole = rows.pop(kernels.WHOLE_STEP)
    assert [sum(column) for column in zip(*rows.values(), strict=True)] == pytest.approx(
        whole, abs=len(rows) / 20
    )
