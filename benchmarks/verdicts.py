"""How often the verdicts err: python -m benchmarks.verdicts [--real]

Without --real the speeds are simulated, and the figures are the same on every machine.
"""

import argparse
import math
from collections import Counter
from pathlib import Path
from statistics import fmean, geometric_mean, median

import numpy as np

from benchmarks import product
from benchmarks.simulated_sweeps import (
    MACHINES,
    Machine,
    best_possible,
    false_alarms,
    score_verdicts,
    verdicts_of_last,
)
from benchmarks.tables import print_table
from runner.analysis.comparison import Comparison, compare
from runner.analysis.stored import StoredSweep, Trial
from runner.records.outputs import SweepFolder
from runner.records.result import Result, Sweep, flatten

_TIMED = ("experiment=benchmark", "dataset=synthetic", "model=mlp", "stop_after=0.5", "threads=1")
# No trial stalls, so settings that differ only in `stall_timeout` do equal work.
_REAL_SWEEPS = {
    "six equal settings": ("model.hidden=[256]", "stall_timeout=901,902,903,904,905,906"),
    "three equal, and three wider": ("model.hidden=[256],[312]", "stall_timeout=901,902,903"),
}
_ONE_FASTER = [1] * 5 + [1.2]
# The machine, the speeds, and the right verdict for the last.
_DIFFERENCES = {
    "One is 1.2x faster": (Machine(), _ONE_FASTER, "faster"),
    "Three are 1.2x faster": (Machine(), [1, 1, 1, 1.2, 1.2, 1.2], "faster"),
    "Even steps from 1x to 1.2x": (Machine(), np.geomspace(1, 1.2, 6).tolist(), "faster"),
    "One is 1.2x faster, with a random walk": (
        MACHINES["5%, and a random walk of 3% a trial"],
        _ONE_FASTER,
        "faster",
    ),
    "One is 1.08x faster, at 1% noise": (Machine([0.01] * 6), [1] * 5 + [1.08], "faster"),
    "All are equal, at 1% noise": (Machine([0.01] * 6), [1] * 6, "same"),
    "All are equal, at 2% noise": (Machine([0.02] * 6), [1] * 6, "same"),
    "One is just past the margin, at 2% noise": (Machine([0.02] * 6), [1] * 5 + [1.0501], "same"),
}


def simulated(sweeps: int) -> None:
    counts = dict.fromkeys((2, 3, 4, 5), sweeps) | {"auto": sweeps // 8}
    rows = [
        {"Noise": name}
        | {f"repeats={r}": f"{false_alarms(machine, r, n):.1%}" for r, n in counts.items()}
        | {"3, without the caveat": f"{false_alarms(machine, 3, sweeps, unwarned=True):.1%}"}
        for name, machine in MACHINES.items()
    ]
    print_table("Sweeps in which an equal setting was called different", rows)

    rows = []
    for name, (machine, speeds, verdict) in _DIFFERENCES.items():
        shares = {}
        for repeats, count in counts.items():
            # One share lies so near 95% that it takes more sweeps to tell on which side.
            count *= 25 if repeats == 3 and not rows else 1
            found, trials = verdicts_of_last(machine, repeats, count, speeds)
            shares[f"repeats={repeats}"] = f"{found[verdict]:.1%}"
        rows.append({"Six settings": name, "Verdict": verdict, **shares, "Its trials": f"{trials:.0f}"})
    print_table("Sweeps in which the last setting got the verdict", rows)

    rows = []
    for noisy in (0.1, 0.15, 0.175, 0.2):
        alarms, power = best_possible(noisy, 3, 250 * sweeps)
        bounds = {"False alarms at 95% found": f"{alarms:.1%}", "Found at 5% false alarms": f"{power:.1%}"}
        rows.append({"The noisy setting": f"{noisy:.1%}", **bounds})
    print_table("The best that any rule can do with three repeats", rows)

    rows = []
    for seeds in (3, 5, 10):
        rates = {
            "False alarms": score_verdicts(sweeps // 4, seeds, [0.005] * 6, 0.01),
            "With one setting 4x as noisy": score_verdicts(sweeps // 4, seeds, [0.005] * 5 + [0.02], 0.01),
            "2 points found": score_verdicts(sweeps // 4, seeds, [0.005] * 6, 0.01, gain=0.02),
        }
        rows.append({"Seeds": str(seeds)} | {name: f"{rate:.1%}" for name, rate in rates.items()})
    print_table("Accuracies of six settings", rows)


def real(sweeps: int, overrides: list[str]) -> None:
    rows = []
    for name, settings in _REAL_SWEEPS.items():
        runs = (product.run(*_TIMED, *settings, "repeats=3", *overrides) for _ in range(sweeps))
        rows.append({"Sweep": name} | _tally([_compared(run.results) for run in runs]))
    print_table(f"{sweeps} real sweeps of each kind", rows)


def _compared(results: list[dict[str, object]]) -> Comparison:
    folder = SweepFolder(Path("real"))
    record = Sweep(name="real", arguments=[], started=0, keys=[], trials=len(results), experiment="runner")
    trials = [Trial(folder.trial(n), Result(**r), flatten(r["config"])) for n, r in enumerate(results)]
    return compare([StoredSweep(folder, record, trials, [])])


def _tally(comparisons: list[Comparison]) -> dict[str, str]:
    equal, wider, ratios, noises, alarms = Counter(), Counter(), [], [], 0
    for comparison in comparisons:
        baseline, is_wrong = comparison.baseline, False
        for row in comparison.rows:
            if row.speed.count > 1:
                noises.append(row.speed.standard_error * math.sqrt(row.speed.count))
            verdict = comparison.speed_verdicts.get(row, "none")
            if row.value("model.hidden") != baseline.value("model.hidden"):
                wider[verdict] += 1
                ratios.append(math.exp(abs(math.log(row.ratio_to(baseline)))))
            elif row is not baseline:
                equal[verdict] += 1
                is_wrong |= verdict in ("faster", "slower")
        alarms += is_wrong
    return {
        "Median noise": f"{median(noises):.1%}" if noises else "-",
        "Busy trials": f"{fmean(trial.result.busy for each in comparisons for trial in each.trials):.0%}",
        "Sweeps with a false alarm": str(alarms),
        "Equal settings": _counts(equal),
        "Wider ones": _counts(wider),
        "Their mean factor": f"{geometric_mean(ratios):.2f}x" if ratios else "",
    }


def _counts(verdicts: Counter[str]) -> str:
    return ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", action="store_true", help="train, on a machine that is otherwise idle")
    parser.add_argument("--sweeps", type=int, help="of each kind (default: 4,000 simulated, or 20 real)")
    parser.add_argument("overrides", nargs="*", help="for --real, such as repeats=auto or device=cpu")
    flags = parser.parse_args()
    if flags.real:
        real(flags.sweeps or 20, flags.overrides)
    else:
        simulated(flags.sweeps or 4000)


if __name__ == "__main__":
    main()
