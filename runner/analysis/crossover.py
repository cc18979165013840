"""Finds the batch size from which a GPU beats the CPU."""

from collections import defaultdict
from itertools import takewhile

from runner.analysis.comparison import Comparison, Row
from runner.analysis.judge import TIES, Judge

ByBatch = dict[int, Row]


def crossovers(comparison: Comparison) -> list[str]:
    """One sentence per GPU and conclusion. Rows are compared only if all their other keys are equal."""
    others = [key for key in comparison.keys if key not in ("device", "batch")]
    series: dict[str, dict[tuple[str, str], ByBatch]] = defaultdict(lambda: defaultdict(dict))
    for row in comparison.rows:
        if row.speed and not row.is_busy and "batch" in row.settings:
            device = row.value("device")
            if device == "auto":
                device = row.ok_trials[0].result.environment.device or "cpu"
            series[row.describe(others)][row.letter, device][row.settings["batch"]] = row

    cases: dict[str, list[str]] = defaultdict(list)
    for case, by_device in series.items():
        cpus = {letter: rows for (letter, device), rows in by_device.items() if device == "cpu"}
        for (letter, device), gpu in by_device.items():
            if device == "cpu" or not cpus:
                continue
            cpu_letter = letter if letter in cpus else next(iter(cpus))
            names = (f"{device} ({letter})", f"the CPU ({cpu_letter})") if letter else (device, "the CPU")
            if conclusion := _conclusion(comparison.judge, gpu, cpus[cpu_letter], *names):
                cases[conclusion].append(case)
    return [f"With {' or '.join(found)}, {text}" if others else text for text, found in cases.items()]


def _conclusion(judge: Judge, gpu: ByBatch, cpu: ByBatch, gpu_name: str, cpu_name: str) -> str | None:
    # Leave out a batch at which only one device learned, since the two did not do the same work.
    batches = sorted(n for n in gpu.keys() & cpu.keys() if {gpu[n].learned, cpu[n].learned} != {True, False})
    if len(batches) < 2:
        return None
    ahead = [batch for batch in batches if (gpu[batch].ratio_to(cpu[batch]) or 0) > 1]
    verdicts = {batch: judge.speed(gpu[batch], cpu[batch]) for batch in batches}
    wins = [batch for batch in ahead if verdicts[batch] not in TIES]
    final_wins = list(takewhile(wins.__contains__, reversed(batches)))
    tried = f"{batches[0]} to {batches[-1]}"
    if len(final_wins) == len(batches):
        text = f"beats {cpu_name} from batch {batches[0]}, the smallest measured on both"
    elif final_wins:
        text = f"beats {cpu_name} from batch {final_wins[-1]}"
    elif wins:
        text = f"beats {cpu_name} only at batch {', '.join(map(str, wins))}, of {tried}"
    else:
        text = f"never {'clearly ' if ahead else ''}beats {cpu_name} at batch {tried}"
    return f"{gpu_name} {text}{' (from single runs)' if None in verdicts.values() else ''}."
