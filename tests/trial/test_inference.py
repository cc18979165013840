"""`mode=inference`: its arithmetic on a fake device, and its figures against plain PyTorch."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

from runner.analysis import columns
from runner.analysis.comparison import compare
from runner.analysis.findings import findings
from runner.analysis.stored import read_sweep
from runner.config.composer import Composer
from runner.config.plan import Plan
from runner.errors import RequestError
from runner.records.files import write_record
from runner.records.metrics_log import MetricsLog
from runner.records.outputs import SweepFolder, TrialFolder
from runner.records.result import Metrics, Sweep
from runner.trial.latency import LatencyTimer
from runner.trial.stopwatch import Timings
from runner.trial.trial import Trial
from tests.ports.plain import port
from tests.support import command, mlflow_runs, spec_of, stored_results, sweep_folder, targets
from tests.support.tasks import TAGGING
from tests.support.together import model
from tests.trial.test_best_weights import NOISY, net, noisy
from tests.trial.test_measurement import FakeMachine

MB = 10**6


@pytest.fixture
def infer(tmp_path):
    folders = (TrialFolder(tmp_path / "inferred" / str(number)) for number in itertools.count())

    def run(*overrides):
        (folder := next(folders)).path.mkdir(parents=True)
        spec = spec_of(
            *{word.partition("=")[0]: word for word in ("device=cpu", "steps=10", *overrides)}.values(),
            "mode=inference",
        )
        result = Trial(spec, folder).run()
        assert result.status == "ok", result.reason
        return result

    return run


def timed(tmp_path, seconds_of, *overrides):
    """The first two calls take far longer, and a call's time passes only when the device is waited for."""
    machine, slow, metrics = FakeMachine(), [30, 5], Metrics()

    def call(number):
        machine.queued += slow.pop(0) if slow else seconds_of(number)

    def between_windows():
        machine.now += 7

    stopwatch, log = machine.stopwatch(Timings()), MetricsLog(tmp_path / "metrics.jsonl")
    timer = LatencyTimer(spec_of("mode=inference", *overrides), stopwatch, machine.synchronize, log)
    timer.run(call, 4, between_windows)
    timer.report(metrics)
    return metrics


def test_percentiles_and_throughput_count_warm_synchronised_calls_only(tmp_path):
    seconds = np.random.default_rng(0).permutation(np.arange(1, 1002)) / 1000
    metrics = timed(tmp_path, seconds.__getitem__, "steps=1001")
    assert (metrics.latency_ms_p50, metrics.latency_ms_p95, metrics.latency_ms_p99) == pytest.approx(
        (501, 951, 991)
    )
    assert metrics.samples_per_second == pytest.approx(4 / 0.501)


@pytest.mark.parametrize(
    ("seconds", "overrides", "calls", "percentiles"),
    [
        (2**-10, (), 1024, 3),
        (2**-7, (), 500, 3),
        (2**-4, (), 160, 2),
        (4, (), 10, 1),
        (2**-4, ("steps=9",), 9, 0),
        (2**-4, ("stop_after=2",), 32, 1),
    ],
)
def test_a_percentile_needs_enough_calls(tmp_path, seconds, overrides, calls, percentiles):
    metrics = timed(tmp_path, lambda _: seconds, *overrides)
    found = [metrics.latency_ms_p50, metrics.latency_ms_p95, metrics.latency_ms_p99]
    assert (metrics.timed_steps, found) == (
        calls,
        [1000 * seconds] * percentiles + [None] * (3 - percentiles),
    )


def store(trained):
    """As a sweep does."""
    trained.folder.write_config(trained.result.config)
    write_record(trained.folder.result_file, trained.result)


def test_a_trials_data_may_have_moved(train, infer, tmp_path):
    inputs, values = targets.arrays("number")
    np.savez(tmp_path / "old.npz", x=inputs, y=values)
    store(trained := train("dataset=npz", f"dataset.path={tmp_path / 'old.npz'}", f"data_dir={tmp_path}"))
    moved = (tmp_path / "old.npz").rename(tmp_path / "new.npz")
    result = infer(f"trial={trained.folder.path}", f"dataset.path={moved}", f"data_dir={tmp_path}")
    assert (result.task, result.applied.parameters) == ("regression", trained.result.applied.parameters)


def test_a_trials_best_weights_lie_as_far_from_fp32_as_in_plain_pytorch(train, infer):
    trained = train(*NOISY, "epochs=40", "monitor=loss", "patience=2")
    store(trained)
    plain, inputs = net().eval(), noisy()[1].tensors[0]
    plain.load_state_dict(torch.load(trained.folder.best_file))
    with torch.no_grad():
        exact = plain(inputs)
        with torch.autocast("cpu", torch.bfloat16):
            rounded = plain(inputs).float()
    result = infer(f"trial={trained.folder.path}", "precision=bf16", "batch=32")
    metrics = result.metrics
    assert metrics.relative_error == pytest.approx(float((rounded - exact).norm() / exact.norm()), rel=1e-4)
    assert metrics.max_absolute_error == pytest.approx(float((rounded - exact).abs().max()), rel=1e-4)
    assert metrics.same_predictions == (rounded.argmax(1) == exact.argmax(1)).float().mean()
    assert (result.learned, result.scores, result.monitor) == (None, {}, None)
    with pytest.raises(RequestError, match="Leave out model"):
        spec_of("mode=inference", f"trial={trained.folder.path}", "model=mlp")


class Watched(nn.Linear):
    """It draws at random even in eval mode."""

    calls = []  # noqa: RUF012

    def __init__(self):
        super().__init__(5, 3)

    def forward(self, inputs):
        self.calls.append((len(inputs), self.training, torch.is_grad_enabled()))
        return super().forward(inputs) + torch.randn(3).to(inputs)


def test_calls_are_on_whole_batches_without_gradients(infer, device, monkeypatch):
    monkeypatch.setattr(Watched, "calls", [])
    result = infer(*port(dataset=noisy, model=Watched)[3:], "batch=100", f"device={device}")
    assert set(Watched.calls[1:]) == {(100, False, False)}
    assert (result.metrics.relative_error, result.metrics.same_predictions) == (0, 1)
    assert [sentence for sentence in result.warnings if "p95" not in sentence] == []


def wide():
    return nn.Sequential(nn.Linear(5, 4000), nn.Linear(4000, 4000), nn.Linear(4000, 3))


def test_memory_is_the_weights_without_gradients_or_optimizer(infer, device):
    result = infer(*port(dataset=noisy, model=wide)[3:], "batch=1", "steps=1", f"device={device}")
    assert 64 * MB < result.metrics.peak_memory_bytes < 100 * MB


def overflowing():
    layer = nn.Linear(5, 3)
    nn.init.constant_(layer.bias, 1e5)
    return layer


def test_outputs_that_overflow_are_reported(infer):
    result = infer(*port(dataset=noisy, model=overflowing)[3:], "precision=fp16")
    assert result.metrics.relative_error is None
    assert any("infinite or NaN" in sentence for sentence in result.warnings)


@pytest.mark.parametrize("case", ["numbers", "labels", "own", "text", "views"])
def test_every_task(infer, tmp_path, case):
    (tmp_path / "text.txt").write_text("To be, or not to be, that is the question. " * 40)
    text = ("model=gpt", "model.layers=1", "model.width=8", "model.heads=2", "dataset.context=8")
    overrides = {
        "own": TAGGING,
        "text": (*text, "dataset=text", f"dataset.path={tmp_path / 'text.txt'}"),
        "views": (*model("views"), "speedups.channels_last=true", "dataset.val_limit=8"),
    }.get(case) or targets.use(case)
    metrics = infer(*overrides, "batch=4", "precision=bf16").metrics
    assert 0 < metrics.relative_error < 0.05
    assert (metrics.tokens_per_second == 8 * metrics.samples_per_second) == (case == "text")


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["mode=inference", "lr=0.1", "optimizer.weight_decay=0"], "no use for lr, optimizer.weight_decay"),
        (["mode=inference", "epochs=1"], "steps= and stop_after= set its length"),
        (["mode=inference", "processes=2"], "cannot honour processes=2"),
        (["mode=inference", "objective=accuracy"], "objective is one of"),
        (["mode=inference", "trial=nowhere"], "There is no trial in nowhere"),
        (["trial=somewhere"], "is for mode=inference"),
        (["mode=train,inference"], "mode holds for the whole sweep"),
    ],
)
def test_what_does_not_apply_is_refused(overrides, words):
    with pytest.raises(RequestError, match=words):
        Plan(Composer(overrides))


def test_inference_is_never_ranked_against_training(train, infer, tmp_path):
    data = ("model=mlp", "dataset.limit=200", "dataset.val_limit=100")
    trained, sweeps = train("batch=8").result, []
    del trained.config["mode"]  # The first release had none.
    for name, result in (("a", trained), ("b", infer(*data, "batch=8"))):
        folder = SweepFolder.create(tmp_path / name)
        folder.write(
            Sweep(name=name, arguments=[], started=0, keys=[], trials=1, experiment="e", status="finished")
        )
        folder.trial(0).write_config(result.config)
        write_record(folder.trial(0).result_file, result)
        sweeps.append(read_sweep(folder))
    comparison = compare(sweeps)
    assert "mode" in comparison.keys
    assert columns.metric_columns(comparison)["ratio"] == ["1.00x", "-"]
    assert findings(comparison) == ["No twin in A: #B0.", "No twin in B: #A0."]


@pytest.mark.slow
def test_a_sweep_has_latency_in_its_table_its_report_and_mlflow(tmp_path):
    settings = ("model=mlp", "device=cpu", "dataset.limit=20", "dataset.val_limit=20", "steps=500")
    done = command(tmp_path, "mode=inference", *settings, "batch=1", "precision=fp32,bf16")
    assert done.returncode == 0, done.stderr
    results, (_, runs) = stored_results(tmp_path), mlflow_runs(tmp_path)
    for name in ("latency_ms_p99", "relative_error"):
        assert [run.data.metrics[name] for run in runs] == pytest.approx(
            [result["metrics"][name] for result in results], rel=1e-3
        )
    for text in (done.stdout, (sweep_folder(tmp_path) / "report.html").read_text()):
        assert all(heading in text for heading in ("p50 ms", "p99 ms", "vs fp32"))
