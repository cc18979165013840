"""The memory and step time of each `activations` mode, beside plain accumulation."""

import statistics
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import cases
from benchmarks.tables import print_table

_LEAST_BATCH = 2
_LANES_ON_CUDA = 5
_GPT = ("model.layers=12", "model.width=256", "dataset.context=256")
# Every later round repeats only this pair, on which the target is set.
_PAIR = ("keep", "disk")


@dataclass(frozen=True)
class Work:
    model: str
    batch: int
    # Where a step takes seconds. The first is not timed.
    steps: int
    # The least saving of memory, and the most step time, of `disk` on the CPU.
    target: tuple[float, float] | None = None

    @property
    def name(self) -> str:
        return f"{self.model}-{self.batch}"


WORKS = (Work("gpt", 16, 4, (5, 1.3)), Work("gpt", 48, 3, (9, 1.3)), Work("resnet18", 16, 4))


def _ways(work: Work, device: str) -> dict[str, list[str]]:
    ways = {mode: [f"activations={mode}"] for mode in ("keep", "disk", "recompute", "both")}
    passes = work.batch // _LEAST_BATCH
    ways[f"accumulation={passes}"] = [f"batch={_LEAST_BATCH}", f"accumulation={passes}"]
    if device == "cpu" and work != WORKS[1]:
        ways["keep, default allocator"] = ["offload.release_memory=false"]
    if device == "cpu" and work == WORKS[0]:
        ways["disk, optimizer in memory"] = ["activations=disk", "offload.optimizer_state=false"]
    return ways


def _case(work: Work, way: list[str], device: str, text: Path) -> cases.Case:
    if device == "cpu":
        length = [f"steps={work.steps}", "untimed_steps=1"]
    elif "activations=disk" in way:
        length = [f"steps={work.steps - 1}", "untimed_steps=1"]
    else:
        length = ["steps=10"]
    if work.model == "gpt":
        dataset, data = "text", [*_GPT, f"dataset.path={text}"]
    else:
        dataset, data = "synthetic", ["dataset.size=224", f"dataset.limit={10 * work.batch}"]
    common = ["dataset.val_limit=2", "offload.release_memory=true", "speedups.cudnn_benchmark=false"]
    return [f"model={work.model}", f"dataset={dataset}", f"batch={work.batch}", *length, *data, *common, *way]


def _sweep(chosen: list[tuple[Work, str]], device: str, folder: Path) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        text = cases.write_text(Path(scratch), 200_000)
        trials = [_case(work, _ways(work, device)[way], device, text) for work, way in chosen]
        lanes = _LANES_ON_CUDA if device == "cuda" else 1
        return cases.run(trials, f"device={device}", f"offload.dir={folder}", lanes=lanes)


def report(works: list[Work], device: str, rounds: int, folder: Path) -> None:
    first = [(work, way) for work in works for way in _ways(work, device)]
    again = [(work, way) for work in works if work.target for way in _PAIR]
    # Every other round is reversed, so that a machine that drifts favours neither side.
    chosen = first + [case for done in range(1, rounds) for case in again[:: -1 if done % 2 else 1]]
    runs: dict[tuple[Work, str], list[dict[str, Any]]] = defaultdict(list)
    for case, result in zip(chosen, _sweep(chosen, device, folder), strict=True):
        runs[case].append(result)

    machine = runs[first[0]][0]["environment"]
    print(f"{machine['chip']}; {machine['cpu_count']} cores of {machine['cpu']}; {machine['versions']}\n")
    rows = [_row(work, way, runs[work, way], runs[work, "keep"]) for work, way in first]
    print_table("Training memory and step time against keep; medians, and the range of the rounds", rows)


def _row(work: Work, way: str, ours: list[dict[str, Any]], kept: list[dict[str, Any]]) -> dict[str, str]:
    row = {"work": work.name, "way": way}
    if failed := next((result for result in (*ours, *kept) if result["status"] != "ok"), None):
        return row | {"failed": failed["reason"]}

    def median(name: str, results: list[dict[str, Any]] = ours) -> float:
        return statistics.median(result["metrics"][name] or 0 for result in results)

    saving = median("peak_memory_bytes", kept) / median("peak_memory_bytes")
    # Each against the keep of its own round.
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
    if way == "disk" and work.target and ours[0]["environment"]["device"] == "cpu":
        least, most = work.target
        row["target"] = f"{least}x in {most}x: {'met' if saving >= least and time <= most else 'MISSED'}"
    return row
