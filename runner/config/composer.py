"""Hydra, set up with our search path."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from string import Template
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from runner.common.text import did_you_mean
from runner.config import messages
from runner.config.locations import BUILT_IN, recipe_files, search_folders, yaml_files
from runner.config.messages import SettingError
from runner.config.overrides import quote, tidy
from runner.config.source import PRIMARY, FolderSource, find_file
from runner.config.yaml_file import Keys, read_yaml
from runner.config.zoo import CLASSIFIERS, TorchvisionSource
from runner.errors import RequestError
from runner.records.result import flatten
from runner.spec import GROUPS, Spec

# A recipe's figures, and values that are only there to be interpolated.
_NOT_SETTINGS = ("published", "vars")


class Composer:
    """One request: its overrides, and the primary config that they apply to."""

    def __init__(
        self,
        overrides: Sequence[str],
        config_name: str | None = None,
        config_dir: str | None = None,
        root: Path | None = None,
    ) -> None:
        """`root` holds the user's conf/ and recipes/, if the working directory does not."""
        self.overrides = tidy(overrides)
        self._config_dirs = [config_dir, *self._take_search_path()]
        settings, self._recipe_folders = search_folders(*self._config_dirs, root=root)
        self._folders = list(dict.fromkeys([*settings, *self._recipe_folders]))
        self.name = self._take_recipe() or config_name or "config"
        if (file := self._find(self.name)) is None:
            hint = did_you_mean(self.name, yaml_files(self._folders))
            raise RequestError(f"There is no config '{self.name}' in conf/ or recipes/.{hint}")
        self._is_built_in = _is_built_in(file)
        self.config_name = self.name if self.name == "config" else PRIMARY + self.name

        if version.getbase() is None or not version.base_at_least("1.2"):
            version.setbase("1.3")
        path = create_config_search_path(None)
        last = SearchPathQuery(provider="schema")
        for source in (FolderSource, TorchvisionSource):
            Plugins.instance().register(source)
        for folder in self._folders:
            path.prepend("main", f"folder://{folder}", last)
        path.prepend("torchvision", "torchvision://", last)
        self.hydra = Hydra("runner", ConfigLoaderImpl(path))

    def as_published(self, *variant: str) -> "Composer":
        """Without the overrides, and for a built-in recipe without the user's files too."""
        if self._is_built_in:
            return Composer(variant, self.name, root=BUILT_IN)
        folders = ",".join(quote(folder) for folder in self._config_dirs if folder)
        return Composer([f"hydra.searchpath=[{folders}]", *variant], self.name)

    def help(self, resolve: bool) -> str:
        """Hydra's help template. Its own renderer takes half a second to list groups that ours leaves out."""
        options = {group: self.hydra.config_loader.get_group_options(group) for group in GROUPS}
        options["model"] = [
            *sorted(set(options["model"]) - set(CLASSIFIERS)),
            "or a torchvision name (resnet18)",
        ]
        with explaining():
            return Template(self.master.hydra.help.template).safe_substitute(
                APP_CONFIG_GROUPS="\n".join(f"{group}: {', '.join(options[group])}" for group in GROUPS),
                CONFIG=OmegaConf.to_yaml(_without_hydra(self.master), resolve=resolve),
            )

    @cached_property
    def master(self) -> DictConfig:
        """The config with sweeps left unexpanded."""
        return self.compose(self.overrides, RunMode.MULTIRUN)

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        with explaining():
            return self.hydra.config_loader.load_configuration(self.config_name, list(overrides), mode)

    def spec(self, overrides: Sequence[str]) -> Spec:
        config = self.compose(overrides)
        holder = HydraConfig.instance()
        before = holder.cfg
        holder.set_config(config)  # for `${hydra:...}`
        try:
            with self.locating(overrides):
                return to_spec(config)
        finally:
            holder.cfg = before

    @contextmanager
    def locating(self, overrides: Sequence[str]) -> Iterator[None]:
        """Add the file and line to the message about a setting that is wrong in a user's file."""
        try:
            yield
        except SettingError as error:
            keys = tuple(error.key.split("."))
            typed = {tuple(override.lstrip("+").partition("=")[0].split(".")) for override in overrides}
            if not any(keys[: len(key)] == key and key[-1] not in GROUPS for key in typed):
                for file, lines in self._users_files(overrides):
                    if line := lines.get(keys):
                        raise RequestError(f"{file}, line {line}: {error}") from None
            raise

    def _users_files(self, overrides: Sequence[str]) -> Iterator[tuple[Path, dict[Keys, int]]]:
        """Those that went into the config, the winning one first, with the line of each full key."""
        loader = self.hydra.config_loader
        used = loader.compute_defaults_list(self.config_name, list(overrides), RunMode.MULTIRUN).defaults
        for entry in reversed(used):
            if (file := self._find(str(entry.config_path))) and not _is_built_in(file):
                lines = read_yaml(file).lines.items()
                yield (
                    file,
                    {tuple(".".join([entry.package or "", *k]).strip(".").split(".")): n for k, n in lines},
                )

    def _find(self, name: str) -> Path | None:
        return next(filter(None, (find_file(folder, name) for folder in self._folders)), None)

    def _take(self, *keys: str) -> str | None:
        """The value of an override that is ours to handle, not Hydra's."""
        for override in self.overrides:
            key, _, value = override.lstrip("+").partition("=")
            if key in keys:
                self.overrides.remove(override)
                return value
        return None

    def _take_search_path(self) -> list[str]:
        """Hydra would search these folders last, and ignore a file named like a built-in one."""
        given = self._take("hydra.searchpath") or "[]"
        with explaining():
            folders = OverridesParser.create().parse_override(f"folders={given}").value()
        return [
            str(name).removeprefix("file://")
            for name in (folders if isinstance(folders, list) else [folders])
        ]

    def _take_recipe(self) -> str | None:
        if (given := self._take("recipe", "recipes")) is None:
            return None
        name, known = re.sub(r"\.ya?ml$", "", given.strip("'")), recipe_files(self._recipe_folders)
        if "," in name:
            raise RequestError("A recipe is a sweep of its own. Run one recipe per command.")
        if name not in known:
            hint = did_you_mean(name, known)
            raise RequestError(f"There is no recipe '{name}'.{hint} See them with: python -m runner list")
        return name


def _is_built_in(file: Path) -> bool:
    return file.is_relative_to(BUILT_IN / "conf") or file.is_relative_to(BUILT_IN / "recipes")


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
        if isinstance(tracking := settings.get("tracking"), dict) and tracking.get("experiment") is None:
            tracking["experiment"] = _default_experiment()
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
    """Turn what wrong settings raise into one message."""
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
    for file in sorted(BUILT_IN.glob("conf/*/*.yaml")):
        keys += [f"{file.parent.name}.{key}" for key in read(file)]
    return [key for key in keys if key != "defaults"]
