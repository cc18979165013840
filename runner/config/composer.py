"""Hydra, set up with our search path."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from string import Template
from typing import Any

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from runner.config import messages
from runner.config.locations import BUILT_IN, recipe_files, search_folders
from runner.config.overrides import tidy
from runner.config.zoo import CLASSIFIERS, TorchvisionSource
from runner.errors import RequestError
from runner.result import flatten
from runner.spec import GROUPS, Spec
from runner.text import did_you_mean

# A recipe's figures, and values that are only there to be interpolated.
_NOT_SETTINGS = ("published", "vars")


class Composer:
    """One request: its overrides, and the primary config that they apply to."""

    def __init__(
        self, overrides: Sequence[str], config_name: str | None = None, config_dir: str | None = None
    ) -> None:
        self._config_dir = config_dir
        settings, self._recipe_folders = search_folders(config_dir)
        self.overrides = tidy(overrides)
        self.config_name = self._take_recipe() or config_name or "config"

        if version.getbase() is None or not version.base_at_least("1.2"):
            version.setbase("1.3")
        Plugins.instance().register(TorchvisionSource)
        path = create_config_search_path(None)
        last = SearchPathQuery(provider="schema")
        for folder in dict.fromkeys([*settings, *self._recipe_folders]):
            path.prepend("main", f"file://{folder}", last)
        path.prepend("torchvision", "torchvision://", last)
        self.hydra = Hydra("runner", ConfigLoaderImpl(path))

    def without_overrides(self) -> "Composer":
        return Composer([], self.config_name, self._config_dir)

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
            return to_spec(config)
        finally:
            holder.cfg = before

    def _take_recipe(self) -> str | None:
        chosen = [override for override in self.overrides if override.lstrip("+").startswith("recipe=")]
        if not chosen:
            return None
        self.overrides.remove(chosen[0])
        name, known = chosen[0].partition("=")[2].removesuffix(".yaml"), recipe_files(self._recipe_folders)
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
        return Spec.model_validate(settings)


@contextmanager
def explaining() -> Iterator[None]:
    """Turn what wrong settings raise into one message."""
    try:
        yield
    except ValidationError as error:
        raise messages.validation_error(error, _known_keys) from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        raise messages.composition_error(error, _known_keys) from None


def _known_keys() -> list[str]:
    def read(file: Path) -> dict[str, Any]:
        return {key: value for key, value in yaml.safe_load(file.read_bytes()).items() if key != "hydra"}

    keys = [*GROUPS, "recipe", *flatten(read(BUILT_IN / "conf" / "config.yaml"))]
    for file in sorted(BUILT_IN.glob("conf/*/*.yaml")):
        keys += [f"{file.parent.name}.{key}" for key in read(file)]
    return [key for key in keys if key != "defaults"]
