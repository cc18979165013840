"""Sets the median latency of `mode=inference` beside that of torch.utils.benchmark, on the same model."""

import json
import statistics
import subprocess
import sys

from benchmarks import product
from benchmarks.tables import print_table

_SIDE, _CLASSES = 224, 10
# A model, its batches and its precisions.
_CASES = {"cpu": ("resnet18", (1, 8), ("fp32",)), "gpu": ("resnet50", (1, 64), ("fp32", "fp16"))}
_SECONDS = 3


def report(device: str, rounds: int) -> None:
    model, batches, precisions = _CASES["cpu" if device == "cpu" else "gpu"]
    ours, theirs = [], []
    for _ in range(rounds):  # In turn, so that a drift favours neither.
        results = product.run(
            *("mode=inference", "engine=plain", f"model={model}", f"device={device}", "dataset=synthetic"),
            *(f"dataset.size={_SIDE}", "dataset.channels=3", f"dataset.classes={_CLASSES}"),
            *(f"dataset.limit={max(batches)}", f"dataset.val_limit={max(batches)}"),
            *(f"batch={','.join(map(str, batches))}", f"precision={','.join(precisions)}"),
        ).results
        ours.append([result["metrics"]["latency_ms_p50"] for result in results])
        cases = [
            [device, model, each["config"]["batch"], each["config"]["precision"], each["applied"]["threads"]]
            for each in results
        ]
        command = [sys.executable, "-m", __name__, json.dumps(cases)]
        theirs.append(json.loads(subprocess.check_output(command, cwd=product.ROOT)))
    medians = (map(statistics.median, zip(*times, strict=True)) for times in (ours, theirs))
    rows = [
        {
            "work": f"{model}, batch {batch}, {precision}",
            "runner": f"{mine:.2f}",
            "torch.utils.benchmark": f"{reference:.2f}",
            "difference": f"{mine / reference - 1:+.1%}",
        }
        for (_, _, batch, precision, _), mine, reference in zip(cases, *medians, strict=True)
    ]
    print_table(f"Median milliseconds per call on {device}, the median of {rounds} rounds", rows)


def _reference_ms(device: str, name: str, batch: int, precision: str, threads: int) -> float:
    import torch
    from torch.utils import benchmark
    from torchvision import models

    torch.backends.cudnn.allow_tf32 = False  # As in runner, where fp32 means fp32.
    model = models.get_model(name, num_classes=_CLASSES).to(device).eval()
    inputs = torch.randn(batch, 3, _SIDE, _SIDE, device=device)

    def call() -> None:
        with torch.no_grad(), torch.autocast(device, torch.float16, enabled=precision == "fp16"):
            model(inputs)

    timer = benchmark.Timer("call()", globals={"call": call}, num_threads=threads)
    timer.timeit(3)
    return 1000 * float(timer.blocked_autorange(min_run_time=_SECONDS).median)


if __name__ == "__main__":
    print(json.dumps([_reference_ms(*case) for case in json.loads(sys.argv[1])]))
