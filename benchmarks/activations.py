"""Compares the memory and step time of each `activations` mode, and of gradient accumulation."""

import statistics
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import cases
from benchmarks.tables import print_table

_MICRO_BATCH = 2
_COMMANDS_ON_CUDA = 5
_GPT = ("model.layers=12", "model.width=256", "dataset.context=256")
# Later rounds repeat only these two modes, because the target is about them.
_REPEATED = ("keep", "disk")


@dataclass(frozen=True)
class Work:
    model: str
    batch: int
    # The length of runs whose steps take seconds. The first step is not timed.
    steps: int
    # For `disk` on the CPU: the minimum memory saving and the maximum slowdown, as factors.
    target: tuple[float, float] | None = None

    @property
    def name(self) -> str:
        return f"{self.model}-{self.batch}"


WORKS = (Work("gpt", 16, 4, (5, 1.3)), Work("gpt", 48, 3, (9, 1.3)), Work("resnet18", 16, 4))


def _variants(work: Work, device: str) -> dict[str, list[str]]:
    variants = {mode: [f"activations={mode}"] for mode in ("keep", "disk", "recompute", "both")}
    passes = work.batch // _MICRO_BATCH
    variants[f"accumulation={passes}"] = [f"batch={_MICRO_BATCH}", f"accumulation={passes}"]
    if device == "cpu" and work != WORKS[1]:
        variants["keep, default allocator"] = ["offload.release_memory=false"]
    if device == "cpu" and work == WORKS[0]:
        variants["disk, optimizer in memory"] = ["activations=disk", "offload.optimizer_state=false"]
    return variants


def _case(work: Work, variant: list[str], device: str, text: Path) -> cases.Case:
    if device == "cpu":
        length = [f"steps={work.steps}", "untimed_steps=1"]
    elif "activations=disk" in variant:
        length = [f"steps={work.steps - 1}", "untimed_steps=1"]
    else:
        length = ["steps=10"]
    if work.model == "gpt":
        dataset, data = "text", [*_GPT, f"dataset.path={text}"]
    else:
        dataset, data = "synthetic", ["dataset.size=224", f"dataset.limit={10 * work.batch}"]
    common = ["dataset.val_limit=2", "offload.release_memory=true", "speedups.cudnn_benchmark=false"]
    return [
        f"model={work.model}",
        f"dataset={dataset}",
        f"batch={work.batch}",
        *length,
        *data,
        *common,
        *variant,
    ]


def _sweep(chosen: list[tuple[Work, str]], device: str, folder: Path) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        text = cases.write_text(Path(scratch), 200_000)
        trials = [_case(work, _variants(work, device)[variant], device, text) for work, variant in chosen]
        commands = _COMMANDS_ON_CUDA if device == "cuda" else 1
        return cases.run(trials, f"device={device}", f"offload.dir={folder}", commands=commands)


def report(works: list[Work], device: str, rounds: int, folder: Path) -> None:
    first = [(work, variant) for work in works for variant in _variants(work, device)]
    again = [(work, variant) for work in works if work.target for variant in _REPEATED]
    # Every other round is reversed, so that a machine that drifts favours neither side.
    chosen = first + [case for done in range(1, rounds) for case in again[:: -1 if done % 2 else 1]]
    runs: dict[tuple[Work, str], list[dict[str, Any]]] = defaultdict(list)
    for case, result in zip(chosen, _sweep(chosen, device, folder), strict=True):
        runs[case].append(result)

    machine = runs[first[0]][0]["environment"]
    print(f"{machine['chip']}; {machine['cpu_count']} cores of {machine['cpu']}; {machine['versions']}\n")
    rows = [_row(work, variant, runs[work, variant], runs[work, "keep"]) for work, variant in first]
    print_table("Training memory and step time against keep; medians, and the range of the rounds", rows)


def _row(work: Work, variant: str, ours: list[dict[str, Any]], kept: list[dict[str, Any]]) -> dict[str, str]:
    row = {"work": work.name, "variant": variant}
    if failed := next((result for result in (*ours, *kept) if result["status"] != "ok"), None):
        return row | {"failed": failed["reason"]}

    def median(name: str, results: list[dict[str, Any]] = ours) -> float:
        return statistics.median(result["metrics"][name] or 0 for result in results)

    saving = median("peak_memory_bytes", kept) / median("peak_memory_bytes")
    # Compare each run with the `keep` run of the same round.
    times = [a["metrics"]["step_ms"] / b["metrics"]["step_ms"] for a, b in zip(ours, kept, strict=False)]
    time = statistics.median(times)
    spread = f" ({min(times):.2f} to {max(times):.2f})" if min(times) < max(times) else ""
    written = median("spill_bytes_per_step")
    row |= {
        "memory MB": f"{median('peak_memory_bytes') / 1e6:,.0f}",
        "less by": f"{saving:.1f}x",
        "step ms": f"{median('step_ms'):,.0f}",
        "time": f"{time:.2f}x{spread}",
        "written MB/step": f"{written / 1e6:,.0f}" if written else "",
    }
    if variant == "disk" and work.target and ours[0]["environment"]["device"] == "cpu":
        min_saving, max_time = work.target
        is_met = saving >= min_saving and time <= max_time
        row["target"] = f"{min_saving}x in {max_time}x: {'met' if is_met else 'MISSED'}"
    return row
