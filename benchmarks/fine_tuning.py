"""LoRA in runner beside transformers' Trainer with peft: the same weights and samples, real tokens only."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import product
from benchmarks.tables import print_table

SHAPES = ("SmolLM2-135M", "Qwen2.5-0.5B")
# Steps in all, of which the first few are not timed. A CPU's step takes seconds.
_STEPS = {"cpu": 8, "gpu": 20}
# The rows of the batch at which both are at their best.
_LARGE_BATCH = 32
_SETTINGS = [(), ("compile=true",), ("compile=true", f"batch={_LARGE_BATCH}", "drop_last=true")]


def report(device: str, shapes: list[str]) -> None:
    steps = _STEPS["cpu" if device == "cpu" else "gpu"]
    for shape in shapes:
        with tempfile.TemporaryDirectory() as folder:
            arguments = map(str, (shape, device, steps, _LARGE_BATCH, folder))
            command = [sys.executable, "-m", "benchmarks.trainer", *arguments]
            subprocess.run(command, cwd=product.ROOT, check=True, stdout=subprocess.DEVNULL)
            found = json.loads(Path(folder, "trainer.json").read_text())
            print(found, flush=True)
            for settings in _SETTINGS if device == "cuda" else [()]:
                found |= _ours(Path(folder), device, steps if device == "cpu" else 3 * steps, settings)
        speed, memory = (next(iter(found.values()))[key] for key in ("tokens_per_second", "peak_bytes"))
        rows = [
            {
                "model": shape,
                "trained by": name,
                "tokens/s": f"{each['tokens_per_second']:,.0f}",
                "ratio": f"{each['tokens_per_second'] / speed:.2f}x",
                "peak GB": f"{each['peak_bytes'] / 1e9:.1f}" if memory else "",
                "share": f"{each['peak_bytes'] / memory:.2f}" if memory else "",
                "tokens a step": f"{each['tokens_per_step']:,.0f}",
                "warm-up s": f"{each['warmup_seconds']:.1f}",
            }
            for name, each in found.items()
        ]
        print_table(f"LoRA of rank 8 on {device}, against Trainer's defaults", rows)


def _ours(folder: Path, device: str, steps: int, settings: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    data = ("dataset=jsonl", f"dataset.path={folder / 'data'}", "dataset.generations=0", f"data_dir={folder}")
    (result,) = product.run(
        *("model=hf", f"model.repo={folder / 'model'}", "adapter=lora", *data),
        *(f"device={device}", f"steps={steps}", "eval_every=1000", "state_limit=null", *settings),
    ).results
    metrics = result["metrics"]
    found = {
        "tokens_per_second": metrics["tokens_per_second"],
        "peak_bytes": metrics["peak_memory_bytes"],
        "tokens_per_step": metrics["tokens_per_second"] * metrics["step_ms"] / 1000,
        "warmup_seconds": metrics["warmup_seconds"] + (metrics["compile_seconds"] or 0),
    }
    print(settings, found, result["applied"]["speedups_left_out"], flush=True)
    return {" ".join(["runner", *settings]): found}
