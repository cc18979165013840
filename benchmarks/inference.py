"""Sets the median latency of `mode=inference` beside that of torch.utils.benchmark, on the same model.

The reference runs between the trial's timed windows, in its process. At batch 1 a GPU waits for the host,
whose speed can change from one second to the next by far more than the two timers differ.
"""

import io
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from itertools import product as combinations
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from benchmarks import product
from benchmarks.tables import print_table

_SIDE, _CLASSES = 224, 10
# A model, its batches and its precisions.
_CASES = {"cpu": ("resnet18", (1, 8), ("fp32",)), "gpu": ("resnet50", (1, 64), ("fp32", "fp16"))}
_TURN_SECONDS = 0.1
# The trial's share of the time. A CPU needs longer for the ten calls that a median takes.
_CPU_SECONDS, _GPU_SECONDS = 5, 2


def report(device: str) -> None:
    subprocess.run([sys.executable, "-m", __name__, device], cwd=product.ROOT, check=True)


def _compare(device: str) -> None:
    model, batches, precisions = _CASES["cpu" if device == "cpu" else "gpu"]
    rows = []
    for batch, precision in combinations(batches, precisions):
        ours, theirs = _medians_ms(device, model, batch, precision)
        rows.append(
            {
                "work": f"{model}, batch {batch}, {precision}",
                "runner": f"{ours:.2f}",
                "torch.utils.benchmark": f"{theirs:.2f}",
                "difference": f"{ours / theirs - 1:+.1%}",
            }
        )
    print_table(f"Median milliseconds per call on {device}", rows)


def _medians_ms(device: str, model: str, batch: int, precision: str) -> tuple[float, float]:
    from runner.config.composer import Composer
    from runner.records.outputs import TrialFolder
    from runner.trial.stopwatch import Stopwatch, Window
    from runner.trial.trial import Trial

    seconds = _CPU_SECONDS if device == "cpu" else _GPU_SECONDS
    overrides = (
        *("mode=inference", "engine=plain", f"model={model}", f"device={device}", f"stop_after={seconds}"),
        *("dataset=synthetic", f"dataset.size={_SIDE}", "dataset.channels=3", f"dataset.classes={_CLASSES}"),
        *(f"dataset.limit={batch}", f"dataset.val_limit={batch}", f"batch={batch}", f"precision={precision}"),
    )
    reference, times = _reference(device, model, batch, precision), []

    class TakingTurns(Stopwatch):
        def stop(self) -> Window:
            window = super().stop()
            if window.warm:
                times.extend(reference.blocked_autorange(min_run_time=_TURN_SECONDS).times)
            return window

    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(io.StringIO()),
        patch("runner.trial.inference.Stopwatch", TakingTurns),
        patch("runner.trial.stopwatch.WINDOW_SECONDS", _TURN_SECONDS),
    ):
        result = Trial(Composer(overrides).spec(overrides), TrialFolder(Path(folder))).run()
    if result.metrics.latency_ms_p50 is None:
        raise SystemExit(f"runner gave no median: {result.reason or result.warnings}")
    return result.metrics.latency_ms_p50, 1000 * median(times)


def _reference(device: str, name: str, batch: int, precision: str) -> Any:
    import torch
    from torch.utils import benchmark
    from torchvision import models

    model = models.get_model(name, num_classes=_CLASSES).to(device).eval()
    inputs = torch.randn(batch, 3, _SIDE, _SIDE, device=device)

    def call() -> None:
        with torch.no_grad(), torch.autocast(device, torch.float16, enabled=precision == "fp16"):
            model(inputs)

    return benchmark.Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads())


if __name__ == "__main__":
    _compare(sys.argv[1])
