"""Hydra's config loader, extended to know which of the user's files each value came from."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import IConfigRepository
from hydra._internal.defaults_list import DefaultsList
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.default_element import ResultDefault
from hydra.core.plugins import Plugins
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from runner.config import fine_tuning_defaults, framework_defaults, table_defaults
from runner.config.locations import is_built_in
from runner.config.source import PRIMARY, FolderSource, find_file
from runner.config.text_settings import is_text, is_text_argument
from runner.config.yaml_file import Keys, read_yaml
from runner.config.zoo import TorchvisionSource

framework_defaults.register()
table_defaults.register()
fine_tuning_defaults.register()


class ConfigLoader(ConfigLoaderImpl):
    def __init__(self, folders: Sequence[Path]) -> None:
        """A file in an earlier folder wins over one of the same name in a later folder."""
        self._folders = folders
        # The user's files that have gone into any config, by their paths inside their folders.
        self.used: dict[str, Path] = {}
        for source in (FolderSource, TorchvisionSource):
            Plugins.instance().register(source)
        path, schema = create_config_search_path(None), SearchPathQuery(provider="schema")
        for folder in folders:
            path.prepend("main", f"folder://{folder}", schema)
        path.prepend("torchvision", "torchvision://", schema)
        super().__init__(path)

    def load_configuration(self, config_name: str | None, *arguments: Any, **options: Any) -> DictConfig:
        config = super().load_configuration(config_name and PRIMARY + config_name, *arguments, **options)
        config.hydra.job.config_name = config_name
        return config

    def compute_defaults_list(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode
    ) -> DefaultsList:
        return super().compute_defaults_list(config_name and PRIMARY + config_name, overrides, run_mode)

    def locate(self, defaults: Sequence[ResultDefault], keys: Keys) -> tuple[Path, int] | None:
        """The user's file and line that gave a setting its value, if any did."""
        for file, package in self._users_files(defaults):
            for own_keys, line in read_yaml(file).lines.items():
                if _full_keys(package, own_keys) == keys:
                    return file, line
        return None

    def _compose_config_from_defaults_list(
        self, defaults: list[ResultDefault], repo: IConfigRepository
    ) -> DictConfig:
        """Give text settings their spelling back. Only now are their full keys and `_target_`s known."""
        config = super()._compose_config_from_defaults_list(defaults, repo)
        for file, package in self._users_files(defaults):
            folder = next(folder for folder in self._folders if file.is_relative_to(folder))
            self.used[file.relative_to(folder).as_posix()] = file
            settings = OmegaConf.to_container(config)
            for own_keys, spelling in read_yaml(file).spellings.items():
                keys = _full_keys(package, own_keys)
                # A value that is no longer a number or a boolean was replaced by a later file.
                if isinstance(_value_at(settings, keys), int | float) and _takes_text(settings, keys):
                    OmegaConf.update(config, ".".join(keys), spelling)
        return config

    def _users_files(self, defaults: Sequence[ResultDefault]) -> Iterator[tuple[Path, str]]:
        """Yield each file with the package that it was merged into, the winning file first."""
        for entry in reversed(defaults):
            file = find_file(self._folders, str(entry.config_path))
            if file and not is_built_in(file):
                yield file, entry.package or ""


def _full_keys(package: str, keys: Keys) -> Keys:
    return tuple(".".join([package, *keys]).strip(".").split("."))


def _takes_text(settings: object, keys: Keys) -> bool:
    target = _value_at(settings, (keys[0], "_target_"))
    return is_text(keys) or (isinstance(target, str) and is_text_argument(target, keys[1:]))


def _value_at(value: object, keys: Keys) -> object:
    for key in keys:
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        value = value.get(key) if isinstance(value, dict) else None
    return value
