"""A sweep as Hydra's launchers, sweepers and callbacks see it."""

from functools import cached_property
from pathlib import Path
from typing import Self

from hydra._internal.callbacks import Callbacks
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from runner.config.composer import explaining
from runner.config.overrides import quote
from runner.config.plan import Plan


class Multirun:
    """As a context manager, it tells the user's callbacks when the sweep starts and ends."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self.plan, self._folder = plan, folder

    @cached_property
    def config(self) -> DictConfig:
        """Composed only on demand, since a plain grid has no use for it."""
        overrides = [
            *self.plan.composer.overrides,
            "hydra.mode=MULTIRUN",
            f"hydra.sweep.dir={quote(str(self._folder))}",
            "hydra.sweep.subdir=${hydra.job.num}",
        ]
        return self.plan.composer.compose(overrides, RunMode.MULTIRUN)

    @cached_property
    def context(self) -> HydraContext:
        with explaining():
            return HydraContext(self.plan.composer.hydra.config_loader, Callbacks(self.config))

    def __enter__(self) -> Self:
        if self.plan.has_callbacks:
            self.context.callbacks.on_multirun_start(self.config, config_name=self.plan.composer.name)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self.plan.has_callbacks and error_type is None:
            self.context.callbacks.on_multirun_end(self.config, config_name=self.plan.composer.name)
