"""Reads one YAML file with OmegaConf's loader, and names the line of anything that is wrong."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf._utils import get_yaml_loader

from runner.common.encoding import decode_text
from runner.errors import RequestError

MAX_BYTES = 1_000_000
MAX_LEVELS = 32
MAX_VALUES = 50_000  # Counted with every alias expanded.

_TAG = "tag:yaml.org,2002:"
# `batch:77` or `batch=77`, which YAML reads as one word.
_PAIR_WITHOUT_SPACE = re.compile(r"\s*([A-Za-z_][\w.]*)(?::(?![\s/\\])| *= *)(\S+)")
# Text copied from a web page has these in its indentation or after a key, and they look like spaces.
_NO_BREAK_SPACE = re.compile(r" *(?:[\w.]+:)?\xa0")
_ZERO_PADDED = re.compile(r"[-+]?0[0-9]{1,18}$")

# The path to a value, such as ("dataset", "mean", "0").
Keys = tuple[str, ...]


@dataclass
class YamlFile:
    """Instances are cached, so copy `content` before changing it."""

    content: dict[str, Any] = field(default_factory=dict)
    package: str | None = None  # From Hydra's `# @package` line.
    lines: dict[Keys, int] = field(default_factory=dict)
    # How each number and boolean was written, for the settings that turn out to be text.
    spellings: dict[Keys, str] = field(default_factory=dict)


def read_yaml(path: Path) -> YamlFile:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Make it readable.") from None
    if len(content) > MAX_BYTES:
        raise RequestError(f"{path} is larger than {MAX_BYTES:,} bytes. Keep data out of the settings.")
    try:
        return _parse(content, path)
    except _LineError as error:
        raise RequestError(f"{path}, line {error.line}: {error}") from None


class _LineError(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def _error_at(node: yaml.Node | yaml.Event, message: str) -> _LineError:
    return _LineError(node.start_mark.line + 1 if node.start_mark else 1, message)


@lru_cache(maxsize=256)  # Every trial of a sweep composes the same files.
def _parse(content: bytes, path: Path) -> YamlFile:
    text = decode_text(content, str(path))
    try:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None or root.tag == f"{_TAG}null":
            return YamlFile()
        if not isinstance(root, yaml.MappingNode):
            _check_spacing(root)
            raise _error_at(root, "this is not a setting. Write each as `key: value`.")
        loader.visit(root, (), 0)
        return YamlFile(loader.construct_document(root), _package(text), loader.lines, loader.spellings)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text.splitlines()) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise _LineError(line, "YAML does not allow this control character. Remove it.") from None
    except (ValueError, TypeError, KeyError) as error:  # A tag does not fit, as in `!!int abc`.
        raise _LineError(1, f"a value below cannot be read ({error}). Correct it.") from None


def _package(text: str) -> str | None:
    """Hydra itself ignores this line unless it is the very first of the file."""
    found = re.search(r"^[ \t]*#[ \t]*@package[ \t]+(\S+)\s*$", text, re.MULTILINE)
    return found[1] if found else None


def _syntax_error(error: yaml.MarkedYAMLError, lines: list[str]) -> _LineError:
    number = min(error.problem_mark.line + 1 if error.problem_mark else 1, len(lines))
    if "\\t" in str(error.problem):
        return _LineError(number, "YAML does not allow a tab here. Use spaces.")
    # The parser may only notice a missing space on the next line.
    for suspect in range(number, max(0, number - 2), -1):
        if advice := _spacing_advice(lines[suspect - 1]):
            return _LineError(suspect, advice)
    return _LineError(number, f"{error.problem}. Correct the YAML there.")


def _spacing_advice(text: str) -> str | None:
    if _NO_BREAK_SPACE.match(text):
        return "YAML does not allow a no-break space here. Type the spaces again."
    pair = _PAIR_WITHOUT_SPACE.match(text)
    return f"write `{pair[1]}: {pair[2]}`, with a colon and a space." if pair else None


def _check_spacing(node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode) and not node.style and (advice := _spacing_advice(node.value)):
        raise _error_at(node, advice)


def _check_level(node: yaml.Node | yaml.Event, level: int) -> None:
    if level > MAX_LEVELS:
        message = f"the settings nest more than {MAX_LEVELS} deep, or contain themselves. Flatten them."
        raise _error_at(node, message)


class _Loader(get_yaml_loader()):  # type: ignore[misc]
    """OmegaConf's loader, with line numbers, size limits and a few corrections.

    `test_where_omegaconf_alone_would_misread` in tests/config/test_yaml.py shows why each is needed.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.lines: dict[Keys, int] = {}
        self.spellings: dict[Keys, str] = {}
        self._level = self._values = 0

    def compose_node(self, parent: yaml.Node | None, index: object) -> Any:
        self._level += 1
        _check_level(self.peek_event(), self._level)
        node = super().compose_node(parent, index)
        self._level -= 1
        return node

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        """YAML 1.1 would read 1:30 in base 60, and 032 in base 8."""
        if ":" in node.value:
            return node.value
        if node.tag == f"{_TAG}float":
            return self.construct_yaml_float(node)
        return int(node.value) if _ZERO_PADDED.match(node.value) else self.construct_yaml_int(node)

    def visit(self, node: yaml.Node, keys: Keys, level: int) -> None:
        """Record lines and spellings. A node is visited, and counted, once for each alias of it."""
        self._values += 1
        if self._values > MAX_VALUES:
            message = f"the file holds more than {MAX_VALUES:,} values, aliases included. Shorten it."
            raise _error_at(node, message)
        _check_level(node, level)
        if isinstance(node, yaml.MappingNode):
            self._visit_mapping(node, keys, level)
        elif isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.lines[(*keys, str(index))] = item.start_mark.line + 1
                self.visit(item, (*keys, str(index)), level + 1)
        elif node.tag in (f"{_TAG}bool", f"{_TAG}int", f"{_TAG}float"):
            self.spellings[keys] = node.value
            if keys[:1] == ("defaults",):  # Hydra's defaults list holds names of files, such as `001`.
                node.tag = f"{_TAG}str"

    def _visit_mapping(self, node: yaml.MappingNode, keys: Keys, level: int) -> None:
        seen: dict[str, int] = {}
        for key, value in node.value:
            name, line = key.value, key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode) or key.tag == f"{_TAG}null":
                raise _error_at(key, "this key is not a name. Put it in quotes.")
            if name in seen:
                raise _error_at(key, f"{name} is already set on line {seen[name]}. Keep one of the two.")
            seen[name] = self.lines[(*keys, name)] = line
            _check_spacing(key)
            if value.start_mark.line > key.start_mark.line:
                _check_spacing(value)
            if key.tag == f"{_TAG}bool":  # A key such as `on` or `no` is a name.
                key.tag = f"{_TAG}str"
            if key.tag == f"{_TAG}merge":
                for merged in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    self.visit(merged, keys, level + 1)
            else:
                self.visit(value, (*keys, name), level + 1)


_Loader.add_constructor(f"{_TAG}int", _Loader.construct_number)
_Loader.add_constructor(f"{_TAG}float", _Loader.construct_number)
# OmegaConf would read 08 and .5e3 as text.
_Loader.add_implicit_resolver(f"{_TAG}int", _ZERO_PADDED, "-+0")
_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+]?\.[0-9]+[eE][-+]?[0-9]+$"), "-+.")
