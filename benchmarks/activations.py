"""Compares the memory and step time of each `activations` mode, beside what limits it."""

import fcntl
import mmap
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks import cases
from benchmarks.tables import print_table

_MICRO_BATCH = 2
_COMMANDS_ON_CUDA = 5
_GPT = ("model.layers=12", "model.width=256", "dataset.context=256")
# Later rounds repeat only these two modes, because the target is about them.
_REPEATED = ("keep", "disk")
# A backward pass has twice the arithmetic of a forward pass, so recomputing makes three parts four.
_RECOMPUTING = 4 / 3
_MAX_RECOMPUTING_ON_CUDA = 1.5
_PROBE_BLOCK_BYTES, _PROBE_BLOCKS = 16 * 2**20, 32
# A variant such as "recompute, compiled" is compared with "keep, compiled".
_MANNERS = {"compiled": "compile=true", "no graph": "speedups.cuda_graph=false"}

Result = dict[str, Any]


@dataclass(frozen=True)
class Bandwidth:
    """In bytes per second, with nothing else going on."""

    name: str
    out: float
    back: float


def _rate(move_block: Callable[[int], object], finish: Callable[[], object] = lambda: None) -> float:
    """The second round counts, since the first allocates."""
    for _ in range(2):
        started = time.perf_counter()
        for block in range(_PROBE_BLOCKS):
            move_block(block * _PROBE_BLOCK_BYTES)
        finish()
    return _PROBE_BLOCKS * _PROBE_BLOCK_BYTES / (time.perf_counter() - started)


def disk_bandwidth(folder: Path) -> Bandwidth:
    folder.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryFile(dir=folder) as file,
        mmap.mmap(-1, _PROBE_BLOCK_BYTES, mmap.MAP_PRIVATE) as block,
    ):
        if hasattr(mmap, "MADV_HUGEPAGE"):  # Small pages would split each transfer, and slow it.
            block.madvise(mmap.MADV_HUGEPAGE)
        block[:] = os.urandom(_PROBE_BLOCK_BYTES)
        if hasattr(fcntl, "F_NOCACHE"):
            fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
        else:
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        out = _rate(lambda start: os.pwrite(file.fileno(), block, start))
        return Bandwidth("disk", out, _rate(lambda start: os.preadv(file.fileno(), [block], start)))


def pcie_bandwidth() -> Bandwidth:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_copy_to_the_host_and_back).result()


def _copy_to_the_host_and_back() -> Bandwidth:
    import torch

    gpu = torch.empty(_PROBE_BLOCK_BYTES, dtype=torch.uint8, device="cuda")
    host = torch.empty(_PROBE_BLOCKS * len(gpu), dtype=torch.uint8, pin_memory=True)
    out = _rate(lambda at: host[at : at + len(gpu)].copy_(gpu, non_blocking=True), torch.cuda.synchronize)
    back = _rate(lambda at: gpu.copy_(host[at : at + len(gpu)], non_blocking=True), torch.cuda.synchronize)
    return Bandwidth("PCIe", out, back)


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
    modes = ("keep", *["host"] * (device == "cuda"), "disk", "recompute", "both")
    variants = {mode: [f"activations={mode}"] for mode in modes}
    passes = work.batch // _MICRO_BATCH
    variants[f"accumulation={passes}"] = [f"batch={_MICRO_BATCH}", f"accumulation={passes}"]
    if device == "cpu" and work != WORKS[1]:
        variants["keep, default allocator"] = ["offload.release_memory=false"]
    if device == "cpu" and work == WORKS[0]:
        variants["disk, optimizer in memory"] = ["activations=disk", "offload.optimizer_state=false"]
    if device == "cuda" and work != WORKS[1]:
        for manner, mode in product(_MANNERS if work == WORKS[0] else ["compiled"], ("keep", "recompute")):
            variants[f"{mode}, {manner}"] = [*variants[mode], _MANNERS[manner]]
    return variants


def _case(work: Work, variant: list[str], device: str, text: Path) -> cases.Case:
    if device == "cpu":
        length = [f"steps={work.steps}", "untimed_steps=1"]
    elif "activations=disk" in variant:
        length = [f"steps={work.steps}", "untimed_steps=2"]
    else:
        length = ["steps=10" if "activations=both" in variant else "steps=40"]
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


def _sweep(chosen: list[tuple[Work, str]], device: str, folder: Path) -> list[Result]:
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
    runs: dict[tuple[Work, str], list[Result]] = defaultdict(list)
    for case, result in zip(chosen, _sweep(chosen, device, folder), strict=True):
        runs[case].append(result)

    machine = runs[first[0]][0]["environment"]
    print(f"{machine['chip']}; {machine['cpu_count']} cores of {machine['cpu']}; {machine['versions']}\n")
    disk = disk_bandwidth(folder)
    links = {"disk": disk, "both": disk} | ({"host": pcie_bandwidth()} if device == "cuda" else {})
    rows = []
    for work, variant in first:
        mode, _, manner = variant.partition(", ")
        kept = runs[work, f"keep, {manner}" if manner in _MANNERS else "keep"]
        rows.append(_row(work, variant, runs[work, variant], kept, links.get(mode)))
    print_table("Training memory and step time against keep; medians, and the range of the rounds", rows)


def _row(
    work: Work, variant: str, ours: list[Result], kept: list[Result], link: Bandwidth | None
) -> dict[str, str]:
    row = {"work": work.name, "variant": variant}
    if failed := next((result for result in (*ours, *kept) if result["status"] != "ok"), None):
        return row | {"failed": failed["reason"]}

    def median(name: str, results: list[Result] = ours) -> float:
        return statistics.median(result["metrics"][name] or 0 for result in results)

    saving = median("peak_memory_bytes", kept) / median("peak_memory_bytes")
    # Compare each run with the `keep` run of the same round.
    times = [a["metrics"]["step_ms"] / b["metrics"]["step_ms"] for a, b in zip(ours, kept, strict=False)]
    slowdown = statistics.median(times)
    spread = f" ({min(times):.2f} to {max(times):.2f})" if min(times) < max(times) else ""
    written = median("spill_bytes_per_step")
    row |= {
        "memory MB": f"{median('peak_memory_bytes') / 1e6:,.0f}",
        "less by": f"{saving:.1f}x",
        "step ms": _ms(median("step_ms")),
        "time": f"{slowdown:.2f}x{spread}",
        "written MB/step": f"{written / 1e6:,.0f}" if written else "",
    }
    recomputes, device = variant.startswith(("recompute", "both")), ours[0]["environment"]["device"]
    if link or recomputes:
        floors = {"arithmetic": median("step_ms", kept) * (_RECOMPUTING if recomputes else 1)}
        if link:
            name = f"{link.name}, {link.out / 1e9:.1f} GB/s out and {link.back / 1e9:.1f} back"
            floors[name] = 1000 * (written / link.out + written / link.back)
        limit = max(floors, key=floors.__getitem__)
        row |= {"limit": limit, "ms at the limit": _ms(floors[limit])}
    if variant == "disk" and work.target and device == "cpu":
        min_saving, max_time = work.target
        row["target"] = _verdict(
            f"{min_saving}x in {max_time}x", saving >= min_saving and slowdown <= max_time
        )
    if variant in ("recompute", "recompute, compiled") and device == "cuda":
        row["target"] = _verdict(f"{_MAX_RECOMPUTING_ON_CUDA}x", slowdown <= _MAX_RECOMPUTING_ON_CUDA)
    return row


def _ms(milliseconds: float) -> str:
    return f"{milliseconds:,.0f}" if milliseconds >= 100 else f"{milliseconds:.1f}"


def _verdict(target: str, is_met: bool) -> str:
    return f"{target}: {'met' if is_met else 'MISSED'}"
