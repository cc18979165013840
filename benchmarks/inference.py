"""Sets the median latency of `mode=inference` beside that of torch.utils.benchmark, on the same model.

Both run in one process, in short turns. At batch 1 a GPU waits for the host, whose speed can differ between
two processes, or two minutes, by more than the timers do.
"""

import io
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from itertools import product as combinations
from pathlib import Path
from statistics import median

from benchmarks import product
from benchmarks.tables import print_table

_SIDE, _CLASSES = 224, 10
# A model, its batches and its precisions.
_CASES = {"cpu": ("resnet18", (1, 8), ("fp32",)), "gpu": ("resnet50", (1, 64), ("fp32", "fp16"))}
_TURN_SECONDS = {"cpu": 3, "gpu": 0.5}


def report(device: str, rounds: int) -> None:
    subprocess.run([sys.executable, "-m", __name__, device, str(rounds)], cwd=product.ROOT, check=True)


def _compare(device: str, rounds: int) -> None:
    kind, rows = "cpu" if device == "cpu" else "gpu", []
    model, batches, precisions = _CASES[kind]
    for batch, precision in combinations(batches, precisions):
        case = device, model, batch, precision, _TURN_SECONDS[kind]
        turns = [(_runner_ms(*case), _reference_ms(*case)) for _ in range(rounds)]
        ours, theirs = zip(*turns, strict=True)
        rows.append(
            {
                "work": f"{model}, batch {batch}, {precision}",
                "runner": _with_range(ours),
                "torch.utils.benchmark": _with_range(theirs),
                "difference": f"{median(mine / other for mine, other in turns) - 1:+.1%}",
            }
        )
    print_table(f"Median milliseconds per call on {device}, and their range in {rounds} rounds", rows)


def _with_range(times: tuple[float, ...]) -> str:
    return f"{median(times):.2f} ({min(times):.2f} to {max(times):.2f})"


def _runner_ms(device: str, model: str, batch: int, precision: str, seconds: float) -> float:
    from runner.config.composer import Composer
    from runner.records.outputs import TrialFolder
    from runner.trial.trial import Trial

    overrides = (
        *("mode=inference", "engine=plain", f"model={model}", f"device={device}", f"stop_after={seconds}"),
        *("dataset=synthetic", f"dataset.size={_SIDE}", "dataset.channels=3", f"dataset.classes={_CLASSES}"),
        *(f"dataset.limit={batch}", f"dataset.val_limit={batch}", f"batch={batch}", f"precision={precision}"),
    )
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        result = Trial(Composer(overrides).spec(overrides), TrialFolder(Path(folder))).run()
    if result.metrics.latency_ms_p50 is None:
        raise SystemExit(f"runner gave no median: {result.reason or result.warnings}")
    return result.metrics.latency_ms_p50


def _reference_ms(device: str, name: str, batch: int, precision: str, seconds: float) -> float:
    import torch
    from torch.utils import benchmark
    from torchvision import models

    torch.backends.cudnn.allow_tf32 = False  # As in runner, where fp32 means fp32.
    model = models.get_model(name, num_classes=_CLASSES).to(device).eval()
    inputs = torch.randn(batch, 3, _SIDE, _SIDE, device=device)

    def call() -> None:
        with torch.no_grad(), torch.autocast(device, torch.float16, enabled=precision == "fp16"):
            model(inputs)

    timer = benchmark.Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads())
    timer.timeit(3)
    return 1000 * float(timer.blocked_autorange(min_run_time=seconds).median)


if __name__ == "__main__":
    _compare(sys.argv[1], int(sys.argv[2]))
