"""A searching sweeper of Hydra's. It picks the trials, and leaves it to us to run them."""

import importlib.metadata
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from runner.common.text import first_line
from runner.config.composer import explaining
from runner.config.plan import Plan
from runner.errors import RequestError
from runner.spec.objective import OBJECTIVES

# The overrides of the trials that the sweeper wants next, by trial number.
Picks = Mapping[int, Sequence[str]]


class _RehearsedError(Exception):
    pass


class Sweeper:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._spec = plan, plan.specs[0]
        settings = plan.composer.master.hydra.sweeper
        self._is_optuna = settings._target_.endswith(".OptunaSweeper")
        # Other sweepers are left to minimise, as they do by default.
        self._maximises = self._is_optuna and OBJECTIVES[self._spec.objective].maximises

    def rehearse(self) -> None:
        """Refuse what the sweeper would fail on, while nothing has been written yet."""

        def stop(picks: Picks) -> NoReturn:
            raise _RehearsedError

        if self._is_optuna:
            self._check(self._plan.composer.master.hydra.sweeper)
            with suppress(_RehearsedError):
                config = self._compose(Path(), None)
                config.hydra.sweeper.storage = None
                self._sweep(config, Callbacks(), stop)

    def run(self, folder: Path, costs_of: Callable[[Picks], list[float]], trials: int | None) -> None:
        """`trials` replaces the number that the settings give."""
        config, name = self._compose(folder, trials), self._plan.composer.config_name
        callbacks = Callbacks(config)
        callbacks.on_multirun_start(config=config, config_name=name)
        self._sweep(config, callbacks, costs_of)
        callbacks.on_multirun_end(config=config, config_name=name)

    def _sweep(
        self, config: DictConfig, callbacks: Callbacks, costs_of: Callable[[Picks], list[float]]
    ) -> None:
        context = HydraContext(config_loader=self._plan.composer.hydra.config_loader, callbacks=callbacks)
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
        is_typed = any(word.startswith("hydra.sweeper.direction=") for word in self._plan.composer.overrides)
        if given != direction and (is_typed or given != "minimize"):
            raise RequestError(
                f"objective={objective} is to {direction}. Leave out hydra.sweeper.direction, "
                f"and choose an objective from {', '.join(OBJECTIVES)}."
            )
        for key in ("n_trials", "n_jobs"):
            if settings[key] < 1:
                raise RequestError(f"hydra.sweeper.{key} should be at least 1.")
        if settings.storage and _storage_is_broken():
            raise RequestError(
                "Optuna 2 cannot keep a study in a database with SQLAlchemy 2. "
                "Leave out hydra.sweeper.storage: `resume` continues a search without it."
            )

    def _compose(self, folder: Path, trials: int | None) -> DictConfig:
        config = self._plan.composer.compose(self._plan.launch_overrides(folder), RunMode.MULTIRUN)
        if self._is_optuna:
            settings = config.hydra.sweeper
            settings.direction = self._direction()
            settings.n_trials = trials or settings.n_trials
            at_once = self._spec.slurm.at_once if self._spec.launcher == "slurm" else self._spec.parallel
            settings.n_jobs = max(settings.n_jobs, at_once or 1)
            # The same seed and the same results give the same picks, which is how a search is resumed.
            if "seed" in settings.sampler and settings.sampler.seed is None:
                settings.sampler.seed = self._spec.seed % 2**32
        return config

    def _direction(self) -> str:
        return "maximize" if self._maximises else "minimize"


class _Launcher:
    def __init__(self, costs_of: Callable[[Picks], list[float]], maximises: bool) -> None:
        self._costs_of, self._sign = costs_of, -1 if maximises else 1

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        # A failed trial is told as the worst there is. One told as failed would teach the sampler nothing.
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
