"""The trials that a request asks for, checked before any starts, and their launch through Hydra."""

import importlib.util
import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import groupby, islice
from pathlib import Path
from typing import Any, cast

from hydra._internal.callbacks import Callbacks
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep, Override
from hydra.core.plugins import Plugins
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from runner.config.composer import Composer, explaining, to_spec
from runner.config.overrides import quote
from runner.errors import RequestError
from runner.spec import GROUPS, Spec

MAX_TRIALS = 10_000

# They hold for a sweep as a whole.
_ONE_VALUE = ("objective", "parallel", "launcher", "slurm")

# Runs the trial of this number, and returns its cost by the objective.
Task = Callable[[int, Spec], float]


class Plan:
    def __init__(self, composer: Composer) -> None:
        self.composer = composer
        _check_installed(composer.overrides)
        hydra = composer.master.hydra
        # A searching sweeper picks each trial from the results so far.
        self.is_search = not hydra.sweeper._target_.endswith(".BasicSweeper")
        self.has_plugin_launcher = not hydra.launcher._target_.endswith(".BasicLauncher")
        self.needs_hydras_launcher = self.has_plugin_launcher or bool(hydra.callbacks)
        if hydra.job.env_set:
            raise RequestError("hydra.job.env_set does not reach a trial's process. Set them in your shell.")
        self._hydra_overrides: list[str] = list(hydra.overrides.hydra)
        with explaining():
            declared = [f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()]
            parser = OverridesParser.create(config_loader=composer.hydra.config_loader)
            # Unresolved: `seed=${batch}` must follow each trial's batch, not the default one.
            given = cast(list[str], OmegaConf.to_container(hydra.overrides.task))
            parsed = parser.parse_overrides([*declared, *given])
            axes = list({override.key_or_group: override for override in parsed}.values())
            self.keys = [axis.key_or_group for axis in axes if axis.is_sweep_override()]
            self.jobs = _samples(axes) if self.is_search else _grid(axes)
        settings = [composer.spec(overrides) for overrides in self.trial_overrides()]
        if len({spec.tracking for spec in settings}) > 1:
            raise RequestError("A sweep is tracked in one place. Give tracking.* one value each.")
        for key in _ONE_VALUE:
            if any(getattr(spec, key) != getattr(settings[0], key) for spec in settings):
                raise RequestError(f"{key} holds for the whole sweep. Give it one value.")
        on_slurm = settings[0].launcher == "slurm"
        self.is_local = not (on_slurm or self.has_plugin_launcher)
        if self.has_plugin_launcher and (on_slurm or settings[0].parallel > 1):
            raise RequestError("hydra/launcher takes the place of launcher and parallel. Keep one of them.")
        if hydra.callbacks and (on_slurm or settings[0].parallel > 1):
            raise RequestError("Hydra's callbacks are not run with launcher=slurm or parallel. Use hooks.")
        self._order = interleave(len(settings), self._repeats(settings))
        # One per trial, in the order they run. For a search, samples that try each value or bound.
        self.specs = [settings[index] for index in self._order]

    def _repeats(self, settings: list[Spec]) -> int:
        repeats = settings[0].repeats
        if "repeats" in self.keys or any(spec.repeats != repeats for spec in settings):
            raise RequestError(
                "repeats cannot be swept: every setting runs equally often. Give it one value."
            )
        if repeats > 1 and self.is_search:
            raise RequestError(
                "repeats does not work with a searching sweeper, which picks each trial itself. "
                "Search without it, then repeat the best values: lr=a,b repeats=3."
            )
        if repeats * len(settings) > MAX_TRIALS:
            raise RequestError(
                f"With repeats={repeats} the sweep has more than {MAX_TRIALS:,} trials. "
                "Lower it, or sweep fewer values."
            )
        return repeats

    def trial_overrides(self) -> list[list[str]]:
        """The overrides of each setting, once however often it is repeated."""
        return [[*self._hydra_overrides, *job] for job in self.jobs]

    def spec_of(self, job: Sequence[str]) -> Spec:
        return self.composer.spec([*self._hydra_overrides, *job])

    def unchecked_config(self, job: Sequence[str]) -> dict[str, Any]:
        """For the record of a trial whose settings are refused: a sample, with the job's values put in."""
        config = self.specs[0].as_config()
        for override in OverridesParser.create().parse_overrides(list(job)):
            if (key := override.key_or_group) in self.keys:
                *parents, last = f"{key}.name".split(".") if key in GROUPS else key.split(".")
                holder = reduce(lambda outer, name: outer.setdefault(name, {}), parents, config)
                holder[last] = override.value()
        return config

    def chosen_folder(self) -> Path | None:
        """Where the user told Hydra to write, if anywhere."""
        for name in ("sweep", "run"):
            if any(override.startswith(f"hydra.{name}.dir=") for override in self._hydra_overrides):
                with explaining():
                    return Path(self.composer.master.hydra[name].dir)
        return None

    def launch_overrides(self, folder: Path) -> list[str]:
        return [
            *self.composer.overrides,
            "hydra.mode=MULTIRUN",
            f"hydra.sweep.dir={quote(str(folder))}",
            "hydra.sweep.subdir=${hydra.job.num}",
        ]

    def launch(self, folder: Path, task: Task) -> None:
        name = self.composer.config_name
        config, callbacks, launcher = self._launcher(folder, task)
        callbacks.on_multirun_start(config=config, config_name=name)
        _run(launcher, [self.jobs[index] for index in self._order], 0)
        callbacks.on_multirun_end(config=config, config_name=name)

    def launch_picks(self, folder: Path, task: Task, picks: Mapping[int, Sequence[str]]) -> None:
        *_, launcher = self._launcher(folder, task)
        # A launcher numbers its jobs without gaps.
        for _, unbroken in groupby(enumerate(picks), lambda pair: pair[1] - pair[0]):
            numbers = [number for _, number in unbroken]
            _run(launcher, [picks[number] for number in numbers], numbers[0])

    def _launcher(self, folder: Path, task: Task) -> tuple[DictConfig, Callbacks, Launcher]:
        config = self.composer.compose(self.launch_overrides(folder), RunMode.MULTIRUN)
        with explaining():
            callbacks = Callbacks(config)
            context = HydraContext(config_loader=self.composer.hydra.config_loader, callbacks=callbacks)
            return config, callbacks, Plugins.instance().instantiate_launcher(context, _Job(task), config)


def _run(launcher: Launcher, jobs: Sequence[Sequence[str]], first: int) -> None:
    for outcome in launcher.launch(jobs, initial_job_idx=first):
        _ = outcome.return_value  # raises if the job did


class _Job:
    """Hydra's task function. A class, so that launchers can pickle it."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def __call__(self, config: DictConfig) -> float:
        return self._task(int(HydraConfig.get().job.num), to_spec(config))


def interleave(settings: int, repeats: int) -> list[int]:
    """Which setting each trial runs: rounds of all settings, so that a steady drift favours none.

    Every setting's trial numbers have the same sum, or are within 1 of it where that cannot be.
    """
    forward = list(range(settings))
    rounds = [forward]
    if repeats % 2 and repeats > 1:
        # A round and its reverse cancel. An odd count needs three that do: the last undoes the first two.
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
    values = [_telling_values(axis) for axis in axes]
    first = [options[0] for options in values]
    others = (
        [*first[:place], option, *first[place + 1 :]]
        for place, options in enumerate(values)
        for option in options[1:]
    )
    return [first, *others]


def _telling_values(axis: Override) -> list[str]:
    if not axis.is_sweep_override():
        return [str(axis.input_line)]
    sweep = axis.value()
    if isinstance(sweep, Glob):
        raise RequestError(f"A search cannot take '{axis.input_line}'. List the values: a,b,c.")
    if isinstance(sweep, IntervalSweep):
        assert sweep.start is not None and sweep.end is not None  # noqa: PT018
        values: list[object] = [sweep.start, sweep.end]
        if isinstance(sweep.start, float):  # It gives fractions, which not every setting takes.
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
