"""The trials that a request asks for, all validated before the first one starts."""

import importlib.util
import math
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, cast

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep, Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from runner.config.composer import Composer, explaining
from runner.config.overrides import tidy
from runner.errors import RequestError
from runner.spec import GROUPS, Spec
from runner.spec.dataset_traits import dataset_traits

MAX_TRIALS = 10_000

# These apply to a sweep as a whole, so they cannot be swept.
SWEEP_WIDE = (
    *("name", "mode", "objective", "max_repeats", "margin"),
    *("parallel", "streams", "launcher", "slurm"),
)


class PlannedTrial(NamedTuple):
    number: int
    spec: Spec
    # Only Hydra's launchers need these, since they compose each job's config themselves.
    overrides: Sequence[str] = ()


class Plan:
    def __init__(self, composer: Composer) -> None:
        self.composer = composer
        _check_installed(composer.overrides)
        hydra = composer.master.hydra
        # A searching sweeper picks each trial from the results so far.
        self.is_search = not hydra.sweeper._target_.endswith(".BasicSweeper")
        self.has_plugin_launcher = not hydra.launcher._target_.endswith(".BasicLauncher")
        self.has_callbacks = bool(hydra.callbacks)
        self.needs_hydra_launcher = self.has_plugin_launcher or self.has_callbacks
        if hydra.job.env_set:
            raise RequestError("hydra.job.env_set does not reach a trial's process. Set them in your shell.")
        self._hydra_overrides: list[str] = list(hydra.overrides.hydra)
        with explaining():
            declared = [f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()]
            parser = OverridesParser.create(config_loader=composer.hydra.config_loader)
            # These stay unresolved, because `seed=${batch}` must follow each trial's own batch.
            given = cast(list[str], OmegaConf.to_container(hydra.overrides.task))
            parsed = parser.parse_overrides([*declared, *given])
            axes = list({override.key_or_group: override for override in parsed}.values())
            self.keys = [axis.key_or_group for axis in axes if axis.is_sweep_override()]
            self.jobs = _samples(axes) if self.is_search else _grid(axes)
        settings = [composer.spec(overrides) for overrides in self.trial_overrides()]
        self._check_launch(settings)
        self.is_local = settings[0].launcher == "local" and not self.has_plugin_launcher
        self._check_experiments(hydra.sweeper)
        if self.is_search and "folds" in self.keys:
            raise RequestError("A search needs the same folds in every trial. Give folds one value.")
        runs = [run for spec, job in zip(settings, self.jobs, strict=True) for run in by_fold(spec, job)]
        # A search's folds are the same for every pick, whose objective is the mean over them.
        self.trials_per_pick = len(runs) // len(settings)
        if len(runs) > len(settings):
            self.keys.append("dataset.fold")
        order = interleave(len(runs), self._repeats([spec for spec, _ in runs]))
        # In the order of their numbers. For a search, these are only samples that try each value or bound.
        self.trials = [PlannedTrial(number, *runs[index]) for number, index in enumerate(order)]
        self.specs = [trial.spec for trial in self.trials]

    def in_running_order(self) -> list[PlannedTrial]:
        """Seeds and folds are repeats of a speed too, so the settings take turns with them as well.

        The numbers stay those of Hydra's grid. Trials that run side by side have no turns to take.
        """
        first = self.specs[0]
        if self.needs_hydra_launcher or first.launcher != "local" or first.at_once != 1:
            return self.trials
        settings: dict[str, list[PlannedTrial]] = defaultdict(list)
        for trial in self.trials:
            dataset = trial.spec.dataset.model_copy(update={"fold": None})
            settings[repr(trial.spec.model_copy(update={"seed": 0, "dataset": dataset}))].append(trial)
        turns = [iter(own) for own in settings.values()]
        order = interleave(len(turns), max(map(len, settings.values())))
        return [trial for index in order for trial in islice(turns[index], 1)]

    def _check_experiments(self, sweeper: DictConfig) -> None:
        """Hydra reads what to sweep before it picks each trial's experiment, and would ignore this."""
        chosen = {word for job in self.jobs for word in job if word.startswith("experiment=")}
        for word in sorted(chosen) if "experiment" in self.keys else ():
            others = [other for other in self.composer.overrides if not other.startswith("experiment=")]
            if self.composer.compose([*others, word], RunMode.MULTIRUN).hydra.sweeper != sweeper:
                raise RequestError(f"{word} is a sweep of its own. Run it alone, and then use `compare`.")

    def _check_launch(self, settings: list[Spec]) -> None:
        first = settings[0]
        if any(spec.tracking != first.tracking for spec in settings):
            raise RequestError("A sweep is tracked in one place. Give tracking.* one value each.")
        for key in SWEEP_WIDE:
            if any(getattr(spec, key) != getattr(first, key) for spec in settings):
                raise RequestError(f"{key} holds for the whole sweep. Give it one value.")
        if first.launcher == "slurm" or first.at_once != 1:
            if self.has_plugin_launcher:
                raise RequestError(
                    "hydra/launcher takes the place of launcher, parallel and streams. Keep one of them."
                )
            if self.has_callbacks:
                raise RequestError(
                    "Hydra's callbacks are not run with launcher=slurm, parallel or streams. Use hooks."
                )

    def _repeats(self, settings: list[Spec]) -> int:
        first = settings[0]
        if "repeats" in self.keys or any(spec.repeats != first.repeats for spec in settings):
            raise RequestError("repeats cannot be swept: it holds for every setting. Give it one value.")
        if first.repeats != 1 and self.is_search:
            raise RequestError(
                "repeats does not work with a searching sweeper, which picks each trial itself. "
                "Search without it, then repeat the best values: lr=a,b repeats=3."
            )
        if (first.max_repeats if first.repeats == "auto" else first.repeats) * len(settings) > MAX_TRIALS:
            raise RequestError(
                f"With its repeats and folds the sweep has more than {MAX_TRIALS:,} trials. "
                "Lower those, or sweep fewer values."
            )
        return first.planned_repeats

    def trial_overrides(self) -> list[list[str]]:
        """The overrides of each setting, once however often it is repeated."""
        return [[*self._hydra_overrides, *job] for job in self.jobs]

    def widened(self, jobs: list[list[str]], overrides: Sequence[str]) -> list[list[str]]:
        """These jobs, and each of them with every combination of the further values."""
        with explaining():
            parser = OverridesParser.create(config_loader=self.composer.hydra.config_loader)
            axes = [_grid([axis]) for axis in parser.parse_overrides(tidy(overrides))]
        for axis in axes:
            if len(jobs) * (len(axis) + 1) > MAX_TRIALS:
                raise RequestError(f"The sweep has more than {MAX_TRIALS:,} trials. Sweep fewer values.")
            more = [_with_override(job, word) for job in jobs for (word,) in axis]
            jobs = list(map(list, dict.fromkeys(map(tuple, jobs + more))))
        return jobs

    def spec_of(self, job: Sequence[str]) -> Spec:
        return self.composer.spec([*self._hydra_overrides, *job])

    def unchecked_config(self, job: Sequence[str]) -> dict[str, Any]:
        """A config to store for a trial whose settings are invalid: a valid one with the job's values."""
        config = self.specs[0].as_config()
        for override in OverridesParser.create().parse_overrides(list(job)):
            if (key := override.key_or_group) in self.keys:
                *parents, last = f"{key}.name".split(".") if key in GROUPS else key.split(".")
                holder = reduce(lambda outer, name: outer.setdefault(name, {}), parents, config)
                holder[last] = override.value()
        return config

    def chosen_folder(self) -> Path | None:
        """The folder that the user gave as `hydra.sweep.dir` or `hydra.run.dir`, if any."""
        for name in ("sweep", "run"):
            if any(override.startswith(f"hydra.{name}.dir=") for override in self._hydra_overrides):
                with explaining():
                    return Path(self.composer.master.hydra[name].dir)
        return None


def key_of(override: str) -> str:
    key = override.lstrip("+~").partition("=")[0]
    return "lr" if key == "optimizer.lr" else key


def _with_override(job: Sequence[str], override: str) -> list[str]:
    """A key that the job has keeps its place, and any `+` before it."""
    key, value = key_of(override), override.partition("=")[2]
    if key not in map(key_of, job):
        return [*job, override]
    return [f"{word.partition('=')[0]}={value}" if key_of(word) == key else word for word in job]


def by_fold(spec: Spec, overrides: Sequence[str]) -> list[tuple[Spec, Sequence[str]]]:
    """The trials of one setting, each with its overrides: one for every fold, or else just one."""
    folds = spec.folds or spec.dataset.folds
    if folds is None or spec.dataset.fold is not None:
        return [(spec, overrides)]
    if "folds" in dataset_traits(spec.dataset.target).unused_keys:
        raise RequestError(f"dataset={spec.dataset.name} cannot be cut into folds. Leave out folds.")
    return [
        (
            spec.model_copy(
                update={
                    "folds": folds,
                    "dataset": spec.dataset.model_copy(update={"folds": folds, "fold": fold}),
                }
            ),
            [*overrides, f"folds={folds}", f"++dataset.folds={folds}", f"++dataset.fold={fold}"],
        )
        for fold in range(folds)
    ]


def interleave(settings: int, repeats: int) -> list[int]:
    """Which setting each trial runs: rounds of all settings, so that a steady drift favours none.

    Every setting's trial numbers have the same sum, or are within 1 of it where that cannot be.
    """
    forward = list(range(settings))
    rounds = [forward]
    if repeats % 2 and repeats > 1:
        # A round and its reverse balance each other. An odd count starts with three that balance.
        half = settings // 2
        rounds.append(forward[half:] + forward[:half])
        rounds.append(sorted(forward, key=lambda index: index + (index - half) % settings, reverse=True))
    while len(rounds) < repeats:
        rounds.append(forward[::-1] if len(rounds) % 2 else forward)
    return [index for order in rounds for index in order]


def _grid(axes: list[Override]) -> list[list[str]]:
    swept = [axis for axis in axes if axis.is_discrete_sweep()]
    counts = [sum(1 for _ in islice(axis.sweep_string_iterator(), MAX_TRIALS + 1)) for axis in swept]
    if 0 in counts:
        raise RequestError(f"'{swept[counts.index(0)].input_line}' has no values. Widen it.")
    if math.prod(counts) > MAX_TRIALS:
        raise RequestError(f"The sweep has more than {MAX_TRIALS:,} trials. Sweep fewer values.")
    if continuous := [axis for axis in axes if axis.is_interval_sweep()]:
        raise RequestError(
            f"'{continuous[0].input_line}' needs a searching sweeper, such as hydra/sweeper=optuna. "
            "Or list the values: a,b,c."
        )
    return BasicSweeper.split_arguments(axes, max_batch_size=None)[0]


def _samples(axes: list[Override]) -> list[list[str]]:
    """The first value of every axis, and then each other value in the place of one of them."""
    values = [_values_to_check(axis) for axis in axes]
    first = [options[0] for options in values]
    others = (
        [*first[:place], option, *first[place + 1 :]]
        for place, options in enumerate(values)
        for option in options[1:]
    )
    return [first, *others]


def _values_to_check(axis: Override) -> list[str]:
    if not axis.is_sweep_override():
        return [str(axis.input_line)]
    sweep = axis.value()
    if isinstance(sweep, Glob):
        raise RequestError(f"A search cannot take '{axis.input_line}'. List the values: a,b,c.")
    if isinstance(sweep, IntervalSweep):
        assert sweep.start is not None and sweep.end is not None  # noqa: PT018
        values: list[object] = [sweep.start, sweep.end]
        if isinstance(sweep.start, float):  # The sweeper will pick fractions, which some settings refuse.
            values.append(round(sweep.start + (sweep.end - sweep.start) / math.pi, 9))
    else:
        values = list(islice(axis.sweep_string_iterator(), MAX_TRIALS))
        if not values:
            raise RequestError(f"'{axis.input_line}' has no values. Widen it.")
        if axis.is_range_sweep():
            values = [values[0], values[-1]]
    return [f"{axis.get_key_element()}={value}" for value in values]


def _check_installed(overrides: Sequence[str]) -> None:
    if "hydra/sweeper=optuna" in overrides and not importlib.util.find_spec("optuna"):
        raise RequestError("hydra/sweeper=optuna needs a package: pip install hydra-optuna-sweeper")
