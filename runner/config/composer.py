"""Composes a request's overrides with conf/ and recipes/ through Hydra, and validates the result."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from string import Template
from typing import Any

from hydra import version
from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from runner.common.text import did_you_mean
from runner.config import messages
from runner.config.inference import allow_moved_data, complete_inference
from runner.config.loader import ConfigLoader
from runner.config.locations import BUILT_IN, is_built_in, recipe_files, search_folders, yaml_files
from runner.config.messages import SettingError
from runner.config.overrides import quote, tidy
from runner.config.source import EXPERIMENT, find_file
from runner.config.variants import Variants
from runner.config.yaml_file import read_yaml
from runner.config.zoo import MODELS
from runner.errors import RequestError
from runner.records.result import flatten
from runner.spec import GROUPS, Spec

# `published` holds a recipe's reference figures, and `vars` holds values that exist only to be interpolated.
_NOT_SETTINGS = ("published", "vars")


class Composer:
    """One request: its overrides, and the primary config that they apply to."""

    def __init__(
        self,
        overrides: Sequence[str],
        config_name: str | None = None,
        config_dir: str | None = None,
        root: Path | None = None,
        stored: Path | None = None,
    ) -> None:
        """`root` is the folder with the user's conf/ and recipes/. It defaults to the working directory.

        `stored` is a sweep's copy of the files that it used, which win over all others.
        """
        self.overrides = allow_moved_data(tidy(overrides))
        self._config_dirs = [
            str(stored) if stored and stored.is_dir() else None,
            config_dir,
            *self._pop_search_path(),
        ]
        settings, self._recipe_folders = search_folders(*self._config_dirs, root=root)
        self._folders = list(dict.fromkeys([*settings, *self._recipe_folders]))
        self.name = self._pop_recipe() or config_name or "config"
        if (file := find_file(self._folders, self.name)) is None:
            hint = did_you_mean(self.name, yaml_files(self._folders))
            raise RequestError(f"There is no config '{self.name}' in conf/ or recipes/.{hint}")
        self._is_built_in = is_built_in(file)

        if version.getbase() is None or not version.base_at_least("1.2"):
            version.setbase("1.3")
        self._loader = ConfigLoader(self._folders)
        self.hydra = Hydra("runner", self._loader)
        self._variants = Variants(self.compose, cache(self._loader.repository.group_exists))

    @property
    def used_files(self) -> dict[str, Path]:
        return self._loader.used

    def as_published(self, *variant: str) -> "Composer":
        """The same request without its overrides. A built-in recipe also ignores the user's files."""
        if self._is_built_in:
            return Composer(variant, self.name, root=BUILT_IN)
        folders = ",".join(quote(folder) for folder in self._config_dirs if folder)
        return Composer([f"hydra.searchpath=[{folders}]", *variant], self.name)

    def help(self, resolve: bool) -> str:
        """Render Hydra's help template. Hydra's own renderer spends half a second on groups that we hide."""
        options = {
            group: self.hydra.config_loader.get_group_options(group) for group in (*GROUPS, EXPERIMENT)
        }
        options["model"] = [
            *sorted(set(options["model"]) - set(MODELS)),
            "or a torchvision name (resnet18)",
        ]
        with explaining():
            return Template(self.master.hydra.help.template).safe_substitute(
                APP_CONFIG_GROUPS="\n".join(
                    f"{group}: {', '.join(names)}" for group, names in options.items()
                ),
                CONFIG=OmegaConf.to_yaml(_without_hydra(self.master), resolve=resolve),
            )

    @cached_property
    def master(self) -> DictConfig:
        """The config with sweeps left unexpanded."""
        return self.compose(self.overrides, RunMode.MULTIRUN)

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        with explaining():
            return self.hydra.config_loader.load_configuration(self.name, list(overrides), mode)

    def spec(self, overrides: Sequence[str]) -> Spec:
        config = self._variants.compose(overrides)
        holder = HydraConfig.instance()
        before = holder.cfg
        holder.set_config(config)  # The `${hydra:...}` resolver reads it from there.
        try:
            with self.locating(overrides):
                return to_spec(config)
        finally:
            holder.cfg = before

    @contextmanager
    def locating(self, overrides: Sequence[str]) -> Iterator[None]:
        """If a wrong setting came from one of the user's files, add that file and line to the message."""
        try:
            yield
        except SettingError as error:
            keys = tuple(error.key.split("."))
            typed = {tuple(override.lstrip("+").partition("=")[0].split(".")) for override in overrides}
            if not any(keys[: len(key)] == key and key[-1] not in GROUPS for key in typed):
                used = self._loader.compute_defaults_list(self.name, list(overrides), RunMode.MULTIRUN)
                if place := self._loader.locate(used.defaults, keys):
                    raise RequestError(f"{place[0]}, line {place[1]}: {error}") from None
            raise

    def _pop_override(self, *keys: str) -> str | None:
        """Remove an override that we handle instead of Hydra, and return its value."""
        for override in self.overrides:
            key, _, value = override.lstrip("+").partition("=")
            if key in keys:
                self.overrides.remove(override)
                return value
        return None

    def _pop_search_path(self) -> list[str]:
        """Hydra would search these folders last, and ignore a file named like a built-in one."""
        given = self._pop_override("hydra.searchpath") or "[]"
        with explaining():
            folders = OverridesParser.create().parse_override(f"folders={given}").value()
        return [
            str(name).removeprefix("file://")
            for name in (folders if isinstance(folders, list) else [folders])
        ]

    def _pop_recipe(self) -> str | None:
        if (given := self._pop_override("recipe", "recipes")) is None:
            return None
        name, known = re.sub(r"\.ya?ml$", "", given.strip("'")), recipe_files(self._recipe_folders)
        if "," in name:
            raise RequestError("A recipe is a sweep of its own. Run one recipe per command.")
        if name not in known:
            hint = did_you_mean(name, known)
            raise RequestError(f"There is no recipe '{name}'.{hint} See them with: python -m runner list")
        return name


def _without_hydra(config: DictConfig) -> DictConfig:
    return OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])


def to_spec(config: DictConfig) -> Spec:
    """Validate a composed trial. `HydraConfig` must hold that trial, as it does inside a job."""
    with explaining():
        settings: Any = OmegaConf.to_container(_without_hydra(config), resolve=True, throw_on_missing=True)
        for key in _NOT_SETTINGS:
            settings.pop(key, None)
        choices = HydraConfig.get().runtime.choices
        for group in GROUPS:
            if isinstance(settings.get(group), dict):
                settings[group] = {"name": choices.get(group) or group, **settings[group]}
        settings[EXPERIMENT] = choices.get(EXPERIMENT)
        if isinstance(tracking := settings.get("tracking"), dict) and tracking.get("experiment") is None:
            tracking["experiment"] = _default_experiment()
        if str(settings.get("mode")).lower() == "inference":
            complete_inference(settings, OmegaConf.to_container(HydraConfig.get().overrides.task))  # type: ignore[arg-type]
        return Spec.model_validate(settings)


def _default_experiment() -> str:
    """Follow MLflow's own variables. The choice is stored with the trial, so `sync` and `resume` keep it."""
    if name := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
        return name
    if number := os.environ.get("MLFLOW_EXPERIMENT_ID"):
        return f"id:{number}"
    return "runner"


@contextmanager
def explaining() -> Iterator[None]:
    """Turn the exceptions that wrong settings cause into a `RequestError` with one clear message."""
    try:
        yield
    except ValidationError as error:
        raise messages.validation_error(error, _known_keys) from None
    except (HydraException, OmegaConfBaseException) as error:
        raise messages.composition_error(error, _known_keys) from None
    except RecursionError:
        raise RequestError("The settings nest too deeply, or include themselves. Simplify them.") from None


def _known_keys() -> list[str]:
    def read(file: Path) -> dict[str, Any]:
        return {key: value for key, value in read_yaml(file).content.items() if key != "hydra"}

    keys = [*GROUPS, "recipe", *flatten(read(BUILT_IN / "conf" / "config.yaml"))]
    for file in sorted(file for group in GROUPS for file in BUILT_IN.glob(f"conf/{group}/*.yaml")):
        keys += [f"{file.parent.name}.{key}" for key in read(file)]
    return [key for key in keys if key != "defaults"]
