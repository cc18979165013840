"""Driving one of Hydra's searching sweepers, which picks the trials but does not launch them."""

import importlib.metadata
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from runner.common.text import first_line
from runner.config.composer import explaining
from runner.config.multirun import Multirun
from runner.config.plan import Plan
from runner.errors import RequestError
from runner.records.result import Record
from runner.spec.objective import OBJECTIVES, objective_of

# The overrides of the trials that the sweeper wants next, by trial number.
Picks = Mapping[int, Sequence[str]]

# The default of Optuna's TPE, which picks at random until this many trials have finished.
_STARTUP_TRIALS = 10


class Rounds(Record):
    """search.json: how Optuna's picks are grouped. A resumed search must group them the same way."""

    size: int
    # The sampler's `n_startup_trials`. None leaves that to the settings.
    startup_trials: int | None = None


class _DryRunOverError(Exception):
    pass


class Sweeper:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._spec = plan, plan.specs[0]
        self._settings = plan.composer.master.hydra.sweeper
        self._is_optuna = self._settings._target_.endswith(".OptunaSweeper")
        # Other sweepers are left to minimise, as they do by default.
        self._maximises = self._is_optuna and objective_of(self._spec.objective).maximises

    def dry_run(self) -> None:
        """Refuse what the sweeper would fail on, before anything has been written."""

        def stop(picks: Picks) -> NoReturn:
            raise _DryRunOverError

        if self._is_optuna:
            self._check(self._settings)
            config = Multirun(self._plan, Path()).config
            self._configure(config.hydra.sweeper, self.plain_rounds(), None)
            config.hydra.sweeper.storage = None
            with suppress(_DryRunOverError):
                self._sweep(config, HydraContext(self._plan.composer.hydra.config_loader, Callbacks()), stop)

    def plain_rounds(self) -> Rounds:
        """Rounds that are wide enough to keep the launcher busy, with the sampler left as it is."""
        return Rounds(size=max(self._settings.n_jobs if self._is_optuna else 1, self._spec.at_once or 1))

    def fitted_rounds(self) -> Rounds:
        """The rounds for a new search, in which a wide round adds no random trials."""
        size = self.plain_rounds().size
        if not self._is_optuna:
            return Rounds(size=size)
        if self._spec.launcher == "slurm" and not self._spec.slurm.at_once and self._is_default("n_jobs", 2):
            # The cluster sets no width, so the search takes about four rounds to learn in.
            size = max(size, min(self._settings.n_trials // 4, _STARTUP_TRIALS))
        if not self._is_default("sampler.n_startup_trials", _STARTUP_TRIALS):
            return Rounds(size=size)
        # TPE gets results only between rounds, so the whole round of the tenth trial would be random.
        return Rounds(size=size, startup_trials=_STARTUP_TRIALS // size * size or _STARTUP_TRIALS)

    def why_mostly_random(self, rounds: Rounds, trials: int | None) -> str | None:
        """A warning if the width of the rounds leaves more than half of the trials to chance."""
        startup = rounds.startup_trials or OmegaConf.select(self._settings, "sampler.n_startup_trials")
        if not (self._is_optuna and startup):
            return None
        total = trials or self._settings.n_trials
        random = min(total, math.ceil(startup / rounds.size) * rounds.size)
        if random <= max(startup, total / 2):
            return None
        return (
            f"With {rounds.size} trials at a time, {random} of the {total} are picked at random. "
            "Raise hydra.sweeper.n_trials, or run fewer at once."
        )

    def run(
        self, multirun: Multirun, rounds: Rounds, trials: int | None, costs_of: Callable[[Picks], list[float]]
    ) -> None:
        """`trials` replaces the number that the settings give."""
        if self._is_optuna:
            self._configure(multirun.config.hydra.sweeper, rounds, trials)
        self._sweep(multirun.config, multirun.context, costs_of)

    def _sweep(
        self, config: DictConfig, context: HydraContext, costs_of: Callable[[Picks], list[float]]
    ) -> None:
        with _quietly():
            with explaining():
                sweeper: Any = Plugins.instance().instantiate_sweeper(
                    config=config, hydra_context=context, task_function=_never_called
                )
            # Hydra's own sweepers are thin shells around the object that holds the launcher.
            getattr(sweeper, "sweeper", sweeper).launcher = _Launcher(costs_of, self._maximises)
            try:
                sweeper.sweep(OmegaConf.to_container(config.hydra.overrides.task))
            except (TypeError, ValueError, NotImplementedError) as error:
                raise RequestError(f"The sweeper cannot search this: {first_line(error)}") from None

    def _check(self, settings: DictConfig) -> None:
        direction, objective = self._direction(), self._spec.objective
        given = getattr(settings.direction, "name", settings.direction)
        if given != direction and (self._is_typed("direction") or given != "minimize"):
            raise RequestError(
                f"objective={objective} is to {direction}. Leave out hydra.sweeper.direction, "
                f"and choose an objective from {', '.join(OBJECTIVES)} or any score."
            )
        for key in ("n_trials", "n_jobs"):
            if settings[key] < 1:
                raise RequestError(f"hydra.sweeper.{key} should be at least 1.")
        if settings.storage and _storage_is_broken():
            raise RequestError(
                "Optuna 2 cannot keep a study in a database with SQLAlchemy 2. "
                "Leave out hydra.sweeper.storage: `resume` continues a search without it."
            )

    def _configure(self, settings: DictConfig, rounds: Rounds, trials: int | None) -> None:
        settings.direction = self._direction()
        settings.n_trials, settings.n_jobs = trials or settings.n_trials, rounds.size
        if rounds.startup_trials:
            settings.sampler.n_startup_trials = rounds.startup_trials
        # The same seed and the same results give the same picks, which is how a search is resumed.
        if "seed" in settings.sampler and settings.sampler.seed is None:
            settings.sampler.seed = self._spec.seed % 2**32

    def _is_typed(self, key: str) -> bool:
        return any(
            word.lstrip("+").startswith(f"hydra.sweeper.{key}=") for word in self._plan.composer.overrides
        )

    def _is_default(self, key: str, default: int) -> bool:
        return bool(OmegaConf.select(self._settings, key) == default) and not self._is_typed(key)

    def _direction(self) -> str:
        return "maximize" if self._maximises else "minimize"


class _Launcher:
    """Stands in for the sweeper's launcher, and answers with the costs of the trials that it picked."""

    def __init__(self, costs_of: Callable[[Picks], list[float]], maximises: bool) -> None:
        self._costs_of, self._sign = costs_of, -1 if maximises else 1

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        # A failed trial is reported as infinitely bad, since the sampler would ignore one marked failed.
        costs = self._costs_of(dict(enumerate(job_overrides, initial_job_idx)))
        return [JobReturn(status=JobStatus.COMPLETED, _return_value=self._sign * cost) for cost in costs]


def _never_called(config: DictConfig) -> NoReturn:
    raise RequestError("This sweeper runs trials by itself, which runner cannot follow. Use Optuna's.")


def _storage_is_broken() -> bool:
    def major(package: str) -> int:
        return int(importlib.metadata.version(package).partition(".")[0])

    return major("optuna") < 3 and major("sqlalchemy") >= 2


@contextmanager
def _quietly() -> Iterator[None]:
    """Optuna announces each study, and warns of its own experimental parts and of infinite values."""
    logging.getLogger("optuna.storages").setLevel(logging.WARNING)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(optuna|cmaes|hydra_plugins|hydra\._internal)\b")
        yield
