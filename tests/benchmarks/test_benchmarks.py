"""The benchmarks run, and their rivals train what the product trains. No speed is asserted."""

import time
from dataclasses import replace

import pytest

from benchmarks import bare_trial, kernels, throughput
from benchmarks.workloads import workloads
from tests.support import spec_of

pytestmark = pytest.mark.slow
WORK = {work.name: work for device in ("cuda", "cpu") for work in workloads(device)}


@pytest.fixture
def rivals():
    pytest.importorskip("lightning")
    from benchmarks import rivals

    return rivals


@pytest.mark.parametrize("name", WORK)
def test_the_rivals_model_is_the_products(rivals, train, name):
    work = WORK[name]
    assert spec_of(*work.overrides()).batch == work.batch
    tiny = replace(work, device="cpu", precision="fp32", steps=1, batch=2, samples=2, compile=False)
    ours = train(*tiny.overrides(), "dataset.val_limit=2").weights
    theirs = rivals.build(work).state_dict()
    assert {key: value.shape for key, value in theirs.items()} == {
        key: value.shape for key, value in ours.items()
    }


@pytest.mark.usefixtures("rivals")
def test_the_table_has_every_contender(capsys):
    every = ("textbook", "lightning", "limit", "eager")
    throughput.report([replace(WORK["mlp"], steps=30, samples=1280, rivals=every)], rounds=1)
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("| mlp"))
    assert row.count("x)") == len(every)


@pytest.mark.usefixtures("rivals")
def test_rounds_against_one_rival_give_its_median_and_extremes(capsys, monkeypatch):
    speeds = iter([3000, 1000])
    monkeypatch.setattr(throughput, "in_fresh_process", lambda *_: next(speeds))
    throughput.report([replace(WORK["mlp"], steps=30, samples=1280).against(["limit", "eager"])], rounds=2)
    medians, extremes, _ = (line for line in capsys.readouterr().out.splitlines() if line.startswith("| mlp"))
    assert medians.count("x)") == 1
    assert "| 2,000 (" in medians
    assert "| 1,000 to 3,000 " in extremes


@pytest.mark.usefixtures("rivals")
def test_the_phases_of_a_bare_trial_follow_each_other():
    started = time.perf_counter()
    seconds = bare_trial.seconds_by_phase("cpu")
    whole = time.perf_counter() - started
    assert list(seconds) == list(bare_trial.PHASES)
    assert min(seconds.values()) > 0
    assert sum(seconds.values()) <= whole


@pytest.mark.usefixtures("rivals")
def test_the_kernel_table_shows_what_only_the_product_does_and_adds_up(capsys, monkeypatch):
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
