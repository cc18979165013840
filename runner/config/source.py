"""A Hydra config source for a folder of YAML files. It also accepts the command line's shorthands in them."""

import copy
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.common.text import first_line
from runner.config.locations import BUILT_IN, SUFFIXES, yaml_files
from runner.config.overrides import quote
from runner.config.text_settings import is_text
from runner.config.yaml_file import read_yaml
from runner.errors import RequestError
from runner.records.result import spell
from runner.spec import GROUPS

# This prefix marks the config that a request starts from, such as a recipe.
PRIMARY = "primary+"
# The file of the primary config. `PRIMARY` itself only joins that file and the experiment.
_PRIMARY_FILE = "file+"
EXPERIMENT = "experiment"
# The built-in config.yaml, under a name that the user's own does not hide.
DEFAULTS = "runner_defaults"
_DEFAULTS_FILE = BUILT_IN / "conf" / "config.yaml"


def find_file(folders: Path | Sequence[Path], name: str) -> Path | None:
    if name == DEFAULTS:
        return _DEFAULTS_FILE
    stem = re.sub(r"\.ya?ml$", "", name.removeprefix(_PRIMARY_FILE))
    searched = [folders] if isinstance(folders, Path) else folders
    files = (folder / f"{stem}{suffix}" for folder in searched for suffix in SUFFIXES)
    return next((file for file in files if file.is_file()), None)


class FolderSource(ConfigSource):
    @staticmethod
    def scheme() -> str:
        return "folder"

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return find_file(Path(self.path), config_path.removeprefix(PRIMARY)) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        if (file := find_file(Path(self.path), config_path.removeprefix(PRIMARY))) is None:
            raise ConfigLoadError(f"Config not found: {config_path}")
        read = read_yaml(file)
        content, package = copy.deepcopy(read.content), read.package
        if config_path.startswith(PRIMARY):
            content, package = _under_experiment(config_path.removeprefix(PRIMARY), content), None
        elif file != _DEFAULTS_FILE and (config_path.startswith(_PRIMARY_FILE) or config_path == "config"):
            content, package = _on_top_of_defaults(file, content), None
        elif package == "_global_" or (package is None and config_path.startswith(f"{EXPERIMENT}/")):
            content, package = _expand_shorthands(file, content), "_global_"
        try:
            return ConfigResult(
                self.provider, self.full_path(), OmegaConf.create(content), {"package": package}
            )
        except OmegaConfBaseException as error:
            line = read.lines.get(tuple(str(error.full_key).split(".")), 1)
            raise RequestError(f"{file}, line {line}: {first_line(error)}. Correct that value.") from None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        folder = Path(self.path, config_path)
        groups = {path.name for path in folder.glob("[!._]*") if path.is_dir()}
        configs = set(yaml_files([folder]))
        wanted = {ObjectType.GROUP: groups, ObjectType.CONFIG: configs}
        return sorted(wanted[results_filter] if results_filter else groups | configs)


def _under_experiment(name: str, content: dict[str, Any]) -> dict[str, Any]:
    """List the experiment after the file. Inside it, Hydra would let the file's choice of a model win."""
    entries: list[Any] = ["_self_", _PRIMARY_FILE + name]
    own = content.get("defaults")
    if not (isinstance(own, list) and any(isinstance(entry, dict) and EXPERIMENT in entry for entry in own)):
        entries.append({EXPERIMENT: content.get(EXPERIMENT)})
    return {"defaults": entries}


def _on_top_of_defaults(file: Path, content: dict[str, Any]) -> dict[str, Any]:
    """Put the base config in the defaults list, so that a user's file holds only what it changes."""
    content = _expand_shorthands(file, content)
    entries = content.get("defaults", [])
    if not any(
        isinstance(entry, str) and entry != "_self_" and "/" not in entry.lstrip("/") for entry in entries
    ):
        entries.insert(0, DEFAULTS if file.stem == "config" else "config")
    elif file.stem == "config":
        entries.insert(0, DEFAULTS)
    return content | {"defaults": entries + ["_self_"] * ("_self_" not in entries)}


def _expand_shorthands(file: Path, content: dict[str, Any]) -> dict[str, Any]:
    """Accept top-level settings as the command line spells them: `model: lenet`, `dataset.size: 64`."""
    entries = content.pop("defaults", None) or []
    if not isinstance(entries, list):
        raise _error_at(file, ("defaults",), "defaults must be a list. Start each of its lines with `- `.")
    entries += [{group: content.pop(group)} for group in GROUPS if isinstance(content.get(group), str)]
    # Hydra requires a choice that replaces another to say `override`, and to come last.
    entries = sorted(map(_as_override, entries), key=lambda entry: str(entry).startswith("{'override "))

    for dotted in [key for key in content if "." in str(key)]:
        *parents, last = str(dotted).split(".")
        holder = content
        for parent in parents:
            holder = holder.setdefault(parent, {})
            if not isinstance(holder, dict):
                raise _error_at(
                    file, (dotted,), f"{parent} is also set to a single value. Keep one of the two."
                )
        holder[last] = content.pop(dotted)

    if isinstance(hydra := content.get("hydra"), dict):
        if "searchpath" in hydra:
            raise _error_at(file, ("hydra", "searchpath"), "give a further folder with --config-dir instead.")
        if isinstance(sweeper := hydra.get("sweeper"), dict) and isinstance(sweeper.get("params"), dict):
            sweeper["params"] = {
                key: _as_sweep(file, key, values) for key, values in sweeper["params"].items()
            }
    return content | ({"defaults": entries} if entries else {})


def _as_override(entry: Any) -> Any:
    if isinstance(entry, dict) and len(entry) == 1:
        ((key, option),) = entry.items()
        if (group := str(key).lstrip("/")) in GROUPS:
            return {f"override /{group}": option}
    return entry


def _as_sweep(file: Path, key: str, values: Any) -> str:
    """Make `[32, 64]` two trials. Hydra would make it one trial whose batch is a list."""
    spellings = read_yaml(file).spellings if is_text(tuple(str(key).lstrip("+").split("."))) else {}

    def word(value: Any, *index: str) -> str:
        spelling = spellings.get(("hydra", "sweeper", "params", key, *index))
        return quote(spelling) if spelling else spell(value)

    if isinstance(values, list):
        return ",".join(word(value, str(index)) for index, value in enumerate(values))
    return word(values)


def _error_at(file: Path, keys: tuple[str, ...], message: str) -> RequestError:
    return RequestError(f"{file}, line {read_yaml(file).lines.get(keys, 1)}: {message}")
