"""Sweeps of made-up speeds and scores, which run in the product's order and get the product's verdicts."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from scipy.stats import norm

from runner.analysis.comparison import Comparison, Row
from runner.analysis.stored import Trial
from runner.analysis.undecided import further_repeats
from runner.config.plan import interleave
from runner.records.result import Monitor
from runner.spec.repeats import FIRST_REPEATS, RepeatSpec
from runner.sweep.auto_repeats import in_turns

Random = np.random.Generator
_ACCURACY = Monitor(name="accuracy", higher_is_better=True)
_MOST_TRIALS = 400


@dataclass(frozen=True)
class Machine:
    # For each setting, the standard deviation of the logarithm of a run's speed.
    noise: Sequence[float] = (0.05,) * 6
    # Draws that noise, at a scale of 1.
    draw: Callable[[Random], float] = lambda random: random.standard_normal()
    # The logarithm of the machine's own speed, during each trial in turn.
    drift: Callable[[Random, np.ndarray], np.ndarray] = lambda random, turns: 0 * turns


def _percent(*values: float) -> list[float]:
    return [value / 100 for value in values]


MACHINES = {
    "5% noise": Machine(),
    "20% noise": Machine([0.2] * 6),
    "Heavy tails: Student's t with 3 degrees, times 5%": Machine(draw=lambda random: random.standard_t(3)),
    "5%, and one run in ten is 30% slower": Machine(
        draw=lambda random: random.standard_normal() + math.log(0.7) / 0.05 * (random.random() < 0.1)
    ),
    "5%, and each trial is 1% slower than the last": Machine(drift=lambda random, turns: -0.01 * turns),
    "5%, and 20% is lost to heat early on": Machine(drift=lambda random, turns: 0.22 * np.exp(-turns / 4)),
    "5%, and a random walk of 3% a trial": Machine(
        drift=lambda random, turns: random.normal(0, 0.03, len(turns)).cumsum()
    ),
    "Unequal: 2% to 8%": Machine(np.linspace(0.02, 0.08, 6)),
    "Unequal: 2% and 8% in turn": Machine(_percent(2, 8, 2, 8, 2, 8)),
    "Unequal: 3%, and one setting 9%": Machine(_percent(3, 3, 3, 3, 3, 9)),
    "Unequal: 5%, and one setting 10%": Machine(_percent(5, 5, 5, 5, 5, 10)),
    "Unequal: 2%, and the baseline 6%": Machine(_percent(6, 2, 2, 2, 2, 2)),
    "Unequal: 8% down to 2%": Machine(np.linspace(0.08, 0.02, 6)),
    "Unequal: 5%, and one setting 15%": Machine(_percent(5, 5, 5, 5, 5, 15)),
    "Unequal: 5%, and the baseline 15%": Machine(_percent(15, 5, 5, 5, 5, 5)),
    "Two settings, 5% and 20%": Machine([0.05, 0.2]),
    "Twenty settings, 10%": Machine([0.1] * 20),
    "Twenty settings, 5%, and the baseline 15%": Machine([0.15] + [0.05] * 19),
}


def made_up_trial(settings: dict[str, object], speed: float, accuracy: float | None = None) -> Trial:
    """Only what the verdicts read. Real records would make a simulation many times slower."""
    metrics = SimpleNamespace(samples_per_second=speed, val_samples=1000)
    result = SimpleNamespace(
        status="ok", metrics=metrics, busy=False, verified=None, learned=None, task="classification"
    )
    trial = Trial(SimpleNamespace(number=0), result, settings)
    trial.scores, trial.monitor = {"val_accuracy": accuracy}, _ACCURACY
    return trial


def compared(trials: Sequence[list[Trial]]) -> Comparison:
    """Takes the trials of each setting."""
    sweep = SimpleNamespace(record=SimpleNamespace(keys=[]))
    return Comparison([sweep], [Row.of(sweep, "", list(own)) for own in trials], [])


def sweep(random: Random, machine: Machine, speeds: Sequence[float], repeats: int | str) -> Comparison:
    settings = RepeatSpec(repeats=repeats).model_dump()
    drift = iter(machine.drift(random, np.arange(_MOST_TRIALS)).tolist())
    trials: list[list[Trial]] = [[] for _ in speeds]
    order = interleave(len(speeds), FIRST_REPEATS if repeats == "auto" else repeats)
    while order:
        for index in order:
            luck = machine.noise[index] * machine.draw(random) + next(drift)
            trials[index].append(made_up_trial(settings, speeds[index] * math.exp(luck)))
        comparison = compared(trials)
        order = in_turns({comparison.rows.index(row): n for row, n in further_repeats(comparison).items()})
    return comparison


def false_alarms(
    machine: Machine, repeats: int | str, sweeps: int, speeds: Sequence[float] = (), unwarned: bool = False
) -> float:
    """The share of sweeps in which any setting that equals the baseline is called different.

    `unwarned` leaves out the sweeps whose table says that it assumes equal noise.
    """
    random, speeds, alarms = np.random.default_rng(0), speeds or [1] * len(machine.noise), 0
    for _ in range(sweeps):
        comparison = sweep(random, machine, speeds, repeats)
        found = zip(speeds[1:], comparison.speed_verdicts.values(), strict=True)
        is_wrong = any(speed == 1 and verdict in ("faster", "slower") for speed, verdict in found)
        alarms += is_wrong and not (unwarned and comparison.assumes_equal_noise)
    return alarms / sweeps


def verdicts_of_last(
    machine: Machine, repeats: int | str, sweeps: int, speeds: Sequence[float]
) -> tuple[dict[str, float], float]:
    """How often the last setting gets each verdict, and the mean number of trials in a sweep."""
    random, verdicts, trials = np.random.default_rng(0), Counter(), 0
    for _ in range(sweeps):
        comparison = sweep(random, machine, speeds, repeats)
        verdicts[comparison.speed_verdicts[comparison.rows[-1]]] += 1 / sweeps
        trials += sum(len(row.trials) for row in comparison.rows)
    return verdicts, trials / sweeps


def best_possible(noisy: float, repeats: int, sweeps: int) -> tuple[float, float]:
    """The fewest false alarms that any rule can have at 95% power, and the most power at 5% false alarms.

    Five settings have 5% noise. The sixth either has that too and differs by 1.2x, or is equal and `noisy`.
    The likelihood ratio is told all this, so no rule that goes by ratios can beat it (Neyman and Pearson).
    """
    random, quiet, shift = np.random.default_rng(0), 0.05, math.log(1.2)

    def error(noise: float) -> float:
        return math.sqrt((noise**2 + quiet**2 / 5) / repeats)

    def evidence(true_gap: float, noise: float) -> np.ndarray:
        gaps = random.normal(true_gap, error(noise), sweeps)
        squares = noise**2 * random.chisquare(repeats - 1, sweeps)
        differs = np.logaddexp(*(norm.logpdf(gaps, side, error(quiet)) for side in (shift, -shift)))
        return differs - norm.logpdf(gaps, 0, error(noisy)) - squares / 2 * (quiet**-2 - noisy**-2)

    real, false = evidence(shift, quiet), evidence(0, noisy)
    return np.mean(false > np.quantile(real, 0.05)), np.mean(real > np.quantile(false, 0.95))


def score_verdicts(sweeps: int, seeds: int, own: Sequence[float], shared: float, gain: float = 0) -> float:
    """Accuracies near 90%. A seed's luck has a part that all settings share, and a part of each one's own.

    Returns the share of sweeps with a false alarm or, with a `gain`, in which the last setting is `better`.
    """
    random, count = np.random.default_rng(0), 0
    for _ in range(sweeps):
        scores = 0.9 + random.normal(0, shared, seeds) + random.normal(0, own, (seeds, len(own))).T
        scores[-1] += gain
        rows = scores.round(3).tolist()
        trials = [[made_up_trial({"seed": seed}, 1, score) for seed, score in enumerate(row)] for row in rows]
        found = list(compared(trials).score_verdicts.values())
        count += found[-1] == "better" if gain else not {"better", "worse"}.isdisjoint(found)
    return count / sweeps
