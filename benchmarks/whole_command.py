"""Times whole sweeps, from Enter to the prompt: runner, Lightning + Hydra + MLflow, and a bare script."""

import re
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from benchmarks import product
from benchmarks.tables import print_table

# Each rival's heading, and its module with any flags.
RIVALS = {
    "floor": ("floor", "benchmarks.scripts.floor"),
    "lightning": ("Lightning + Hydra + MLflow", "benchmarks.scripts.lightning_sweep", "--multirun"),
}
# A contender that scores less has not done the work. Guessing scores 0.1.
_LEAST_ACCURACY = 0.3


@dataclass(frozen=True)
class Sweep:
    model: str
    epochs: int
    batches: Sequence[int] = (64,)
    seeds: int = 1

    def overrides(self, device: str) -> list[str]:
        swept = {"batch": self.batches, "seed": range(self.seeds)}
        fixed = [f"model={self.model}", f"device={device}", f"epochs={self.epochs}"]
        return fixed + [f"{key}={','.join(map(str, values))}" for key, values in swept.items()]


def report(device: str, rivals: Collection[str], trials: Sequence[int], rounds: int) -> None:
    """`trials` are the sizes of two sweeps of short trials, whose difference gives a further trial's cost."""
    few, many = trials
    epochs = 1 if device == "cpu" else 4
    sweeps = {f"the README's first sweep, epochs={epochs}": Sweep("resnet18", epochs, (32, 64, 128))}
    sweeps |= {f"{count} short trials": Sweep("mlp", 1, seeds=count) for count in (few, many)}
    contenders = ["runner", *(rival for rival in RIVALS if rival in rivals)]
    seconds, training = {}, []
    for work, sweep in sweeps.items():
        # The contenders take turns, so that a machine that drifts favours none of them.
        runs = [{name: run(name, sweep, device) for name in contenders} for _ in range(rounds)]
        seconds[work] = {
            name: statistics.median(each[name].wall_seconds for each in runs) for name in contenders
        }
        training = [result["metrics"] for each in runs for result in each["runner"].results[few:]]
    *_, fewer, more = seconds.values()
    further = seconds["each further trial"] = {
        name: (more[name] - fewer[name]) / (many - few) for name in contenders
    }
    print_table(
        f"Seconds of the whole command on {device}; in brackets, divided by runner's",
        [_row(work, taken) for work, taken in seconds.items()],
    )
    trained = statistics.fmean(metrics["train_seconds"] + metrics["eval_seconds"] for metrics in training)
    print(
        f"A further trial of runner's trains and evaluates for {trained:.2f} s, "
        f"and takes {further['runner'] - trained:.2f} s more.\n"
    )


def run(contender: str, sweep: Sweep, device: str) -> product.Run:
    if contender == "runner":
        done = product.run(*sweep.overrides(device))
        scores = [result["metrics"]["val_accuracy"] for result in done.results]
    else:
        _, module, *flags = RIVALS[contender]
        done = product.run(*flags, *sweep.overrides(device), module=module)
        scores = [float(score) for score in re.findall(r"accuracy ([0-9.]+)", done.shown)]
    if len(scores) != sweep.seeds * len(sweep.batches) or max(scores) < _LEAST_ACCURACY:
        raise SystemExit(f"{contender} did not train every trial of {sweep}. Its accuracies: {scores}")
    return done


def _row(work: str, seconds: dict[str, float]) -> dict[str, str]:
    ours = seconds["runner"]
    rivals = {RIVALS[name][0]: taken for name, taken in seconds.items() if name in RIVALS}
    cells = {heading: f"{taken:.3g} ({taken / ours:.2f}x)" for heading, taken in rivals.items()}
    return {"work": work, "runner": f"{ours:.3g}"} | cells
