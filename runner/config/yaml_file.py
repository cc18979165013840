"""Reading one YAML file as its author meant it, or saying on which line that cannot be done."""

import codecs
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from runner.errors import RequestError

MAX_BYTES = 1_000_000
MAX_LEVELS = 32
MAX_VALUES = 50_000  # with every alias written out

# The values of these keys are text, whatever they look like: `no` is a name, and `1.10` a folder.
_TEXT_KEYS = {"data_dir", "experiment", "names", "path", "uri"}
_TAG = "tag:yaml.org,2002:"
_SQUEEZED_PAIR = re.compile(r"\s*([A-Za-z_][\w.]*)(?::(?![\s/\\])| *= *)(\S+)")

Keys = tuple[str, ...]


@dataclass(frozen=True)
class YamlFile:
    content: dict[str, Any]  # shared between callers: copy it to change it
    package: str | None  # from Hydra's `# @package` line
    lines: dict[Keys, int]


def read_yaml(path: Path) -> YamlFile:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Make it readable.") from None
    if len(content) > MAX_BYTES:
        raise RequestError(f"{path} is larger than {MAX_BYTES:,} bytes. Keep data out of the settings.")
    try:
        return _parse(content)
    except _LineError as error:
        raise RequestError(f"{path}, line {error.line}: {error}") from None


class _LineError(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def _at(node: yaml.Node | yaml.Event, message: str) -> _LineError:
    return _LineError(node.start_mark.line + 1 if node.start_mark else 1, message)


@lru_cache(maxsize=256)  # Every trial of a sweep composes the same files.
def _parse(content: bytes) -> YamlFile:
    text = _decode(content)
    try:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None or root.tag == f"{_TAG}null":
            return YamlFile({}, None, {})
        if not isinstance(root, yaml.MappingNode):
            _refuse_squeezed_pair(root)
            raise _at(root, "this is not a setting. Write each as `key: value`.")
        loader.tidy(root, (), 0)
        return YamlFile(loader.construct_document(root), _package(text), loader.lines)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text.splitlines()) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise _LineError(line, "YAML does not allow this control character. Remove it.") from None
    except ValueError as error:  # such as `!!int abc`
        raise _LineError(1, f"a value below cannot be read ({error}). Correct it.") from None


def _decode(content: bytes) -> str:
    # Windows' editors start a file with a mark that is not part of the text.
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise _LineError(line, "this is not UTF-8 text. Save the file as UTF-8.") from None


def _package(text: str) -> str | None:
    """Hydra itself overlooks the line unless it is the very first."""
    found = re.search(r"^[ \t]*#[ \t]*@package[ \t]+(\S+)\s*$", text, re.MULTILINE)
    return found[1] if found else None


def _syntax_error(error: yaml.MarkedYAMLError, lines: list[str]) -> _LineError:
    number = min(error.problem_mark.line + 1 if error.problem_mark else 1, len(lines))
    if "\\t" in str(error.problem):
        return _LineError(number, "YAML does not allow a tab here. Use spaces.")
    # The parser only stumbles a line later.
    for suspect in range(number, max(0, number - 2), -1):
        if pair := _SQUEEZED_PAIR.match(lines[suspect - 1]):
            return _LineError(suspect, _spelled_out(pair))
    return _LineError(number, f"{error.problem}. Correct the YAML there.")


def _spelled_out(pair: re.Match[str]) -> str:
    return f"write `{pair[1]}: {pair[2]}`, with a colon and a space."


def _refuse_squeezed_pair(node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode) and not node.style and (pair := _SQUEEZED_PAIR.match(node.value)):
        raise _at(node, _spelled_out(pair))


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.lines: dict[Keys, int] = {}
        self._level = self._values = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self._level += 1
        _check_level(self.peek_event(), self._level)  # type: ignore[no-untyped-call]
        node = super().compose_node(parent, index)
        self._level -= 1
        return node

    def tidy(self, node: yaml.Node, keys: Keys, level: int) -> None:
        """Visits a node once for each alias of it, so the count is that of the finished settings."""
        self._values += 1
        if self._values > MAX_VALUES:
            raise _at(node, f"the file holds more than {MAX_VALUES:,} values, aliases included. Shorten it.")
        _check_level(node, level)
        if isinstance(node, yaml.MappingNode):
            self._tidy_mapping(node, keys, level)
        elif isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.lines[(*keys, str(index))] = item.start_mark.line + 1
                self.tidy(item, keys if isinstance(item, yaml.ScalarNode) else (*keys, str(index)), level + 1)
        elif isinstance(node, yaml.ScalarNode) and not node.style:
            _retype(node, is_text=keys[-1] in _TEXT_KEYS)

    def _tidy_mapping(self, node: yaml.MappingNode, keys: Keys, level: int) -> None:
        seen: dict[str, int] = {}
        for key, value in node.value:
            name, line = key.value, key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode) or key.tag == f"{_TAG}null":
                raise _at(key, "this key is not a name. Put it in quotes.")
            if name in seen:
                raise _at(key, f"{name} is already set on line {seen[name]}. Keep one of the two.")
            seen[name] = self.lines[(*keys, name)] = line
            _refuse_squeezed_pair(key)
            if value.start_mark.line > key.start_mark.line:
                _refuse_squeezed_pair(value)
            if key.tag in (f"{_TAG}bool", f"{_TAG}timestamp"):
                key.tag = f"{_TAG}str"
            self.tidy(value, (*keys, name), level + 1)


def _check_level(place: yaml.Node | yaml.Event, level: int) -> None:
    if level > MAX_LEVELS:
        raise _at(
            place, f"the settings nest more than {MAX_LEVELS} deep, or contain themselves. Flatten them."
        )


def _retype(node: yaml.ScalarNode, is_text: bool) -> None:
    """YAML 1.1 reads 032 as 26, 1:30 as 90, and 1e-3 as text."""
    kind, word = node.tag.removeprefix(_TAG), node.value
    if kind not in ("str", "bool", "int", "float", "timestamp"):
        return
    if is_text or kind == "timestamp":
        kind = "str"
    elif kind in ("int", "float") and ":" in word:
        raise _at(node, f"{word} could be a time or text. Write a plain number, or put it in quotes.")
    elif re.fullmatch(r"[-+]?0[0-9]{1,18}", word):
        kind, node.value = "int", str(int(word))
    elif re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+", word):
        kind = "float"
    node.tag = f"{_TAG}{kind}"
