"""Compares runner's steady-state speed with that of its rivals."""

import statistics
import sys
from collections import defaultdict
from dataclasses import replace

from benchmarks import product
from benchmarks.processes import in_fresh_process
from benchmarks.tables import print_table
from benchmarks.workloads import Workload


def report(chosen: list[Workload], rounds: int) -> None:
    speeds: dict[tuple[str, Workload], list[float]] = defaultdict(list)
    runs: dict[Workload, list[product.Run]] = defaultdict(list)
    # Take turns in each round, so that any drift of the machine affects all contenders alike.
    for done in range(rounds):
        for work in chosen:
            runs[work].append(product.run(*work.overrides()))
            speeds["runner", work].append(runs[work][-1].results[0]["metrics"]["samples_per_second"])
            for rival in work.rivals:
                key = _measurement_key(rival, work)
                if len(speeds[key]) == done:
                    speeds[key].append(in_fresh_process("measure", *key))
            latest = {
                name: round(speeds[_measurement_key(name, work)][-1]) for name in ("runner", *work.rivals)
            }
            print(latest | _costs(work, runs[work][-1]), file=sys.stderr, flush=True)

    def row(work: Workload) -> dict[str, str]:
        ours = statistics.median(speeds["runner", work])
        cells = {"work": work.name, "runner": f"{ours:,.0f}"}
        for rival in work.rivals:
            theirs = statistics.median(speeds[_measurement_key(rival, work)])
            cells[rival] = f"{theirs:,.0f} ({ours / theirs:.2f}x)"
        return cells

    def extremes(work: Workload) -> dict[str, str]:
        found = {name: speeds[_measurement_key(name, work)] for name in ("runner", *work.rivals)}
        cells = {name: f"{min(each):,.0f} to {max(each):,.0f}" for name, each in found.items()}
        return {"work": work.name} | cells

    machine = runs[chosen[0]][0].results[0]["environment"]
    print(f"{machine['chip']}; {machine['cpu_count']} cores of {machine['cpu']}; {machine['versions']}\n")
    title = f"Samples per second in {chosen[0].precision}, median of {rounds}; in brackets, runner over that"
    print_table(title, [row(work) for work in chosen])
    if rounds > 1:
        print_table("The slowest and the fastest round", [extremes(work) for work in chosen])
    print_table("The whole command, first round", [_costs(work, runs[work][0]) for work in chosen])


def _measurement_key(contender: str, work: Workload) -> tuple[str, Workload]:
    """The textbook loop and Lightning never compile, so one measurement serves both rows."""
    return contender, replace(work, compile=False) if contender in ("textbook", "lightning") else work


def _costs(work: Workload, run: product.Run) -> dict[str, str]:
    metrics = run.results[0]["metrics"]

    def shown(name: str, form: str, factor: float = 1) -> str:
        return "" if metrics[name] is None else format(metrics[name] * factor, form)

    return {
        "work": work.name,
        "wall s": f"{run.wall_seconds:.1f}",
        "steady s": shown("timed_seconds", ".1f"),
        "warm-up s": shown("warmup_seconds", ".1f"),
        "compile s": shown("compile_seconds", ".1f"),
        "TFLOP/s": shown("flops_per_second", ".3g", 1e-12),
        "of ceiling": shown("ceiling_share", ".1%"),
        "mJ/sample": shown("joules_per_sample", ".3g", 1e3),
    }
