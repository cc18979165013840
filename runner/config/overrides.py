"""Rewrites overrides as people type them into what Hydra's grammar accepts."""

import os
import re
from collections.abc import Iterable

from hydra.core.override_parser.types import Quote, QuotedString

from runner.common.redaction import hide_secrets
from runner.config.text_settings import is_text
from runner.errors import RequestError
from runner.spec import GROUPS

# These settings are free text, in which a comma does not start a sweep.
_FREE_TEXT_KEYS = {
    "name",
    "data_dir",
    "dataset.path",
    "offload.dir",
    "tracking.uri",
    "tracking.experiment",
    "hydra.sweep.dir",
    "hydra.run.dir",
}
# The characters that Hydra's grammar accepts without quotes, and the comma of a sweep.
_BARE = re.compile(r"[\w/:\-+.$%*@?|\\ ,]*", re.ASCII)
_PLAIN_TEXT = re.compile(r"(?!(true|false|null|inf|nan)$)[a-z_/][\w/.:\-]*", re.ASCII | re.IGNORECASE)
# A whole value, or an item of a sweep or list, that Hydra would read as a float.
_FLOAT = re.compile(r"(?<![^,\[])(?:[0-9]+\.[0-9]*|[0-9.]+[eE][-+]?[0-9]+)(?![^,\]])")


def tidy(overrides: Iterable[str]) -> list[str]:
    """Quote the values that need it, drop repeats, and refuse what Hydra would misread or crash on."""
    joined: list[str] = []
    for word in overrides:
        # The shell splits `batch=32, 64` in two.
        if joined and "=" not in word and (joined[-1].endswith(",") or word.startswith(",")):
            joined[-1] += word
        else:
            joined.append(word)
    by_key: dict[str, str] = {}
    for override in joined:
        key, equals, value = override.partition("=")
        if not equals and not key.startswith("~"):
            raise RequestError(
                f"'{hide_secrets(override)}' is not a setting. Write key=value, with no spaces around '=', "
                "and put quotes around a value that holds spaces."
            )
        if key in GROUPS and value in ("", "null"):
            raise RequestError(f"{key} cannot be empty. See the options with: python -m runner list")
        if key in ("hydra/sweeper", "hydra/launcher") and value in ("", "null"):
            raise RequestError(f"{key} cannot be empty. Leave it out, or write {key}=basic.")
        if re.search(r"range\([^()]*(,[^(),]*,|step *=) *[-+]?[0.]+ *\)", value):
            raise RequestError(f"'{override}' never ends. Give range() a step other than 0.")
        if key.lstrip("+") == "optimizer.lr":
            key = "lr"  # The optimizer's `lr` is only the default of the top-level one.
        if key.lstrip("+") == "experiment":
            key, value = "experiment", _experiments(value)  # Hydra's own custom is `+experiment=`.
        override = f"{key}{equals}{_quote_text(key.lstrip('+'), value)}"
        if by_key.setdefault(key.lstrip("+"), override) != override:
            both = hide_secrets(f"{by_key[key.lstrip('+')]} and {override}")
            raise RequestError(f"{key} is given twice: {both}. Keep one, or sweep with {key}=a,b.")
    return list(by_key.values())


def quote(text: str) -> str:
    return QuotedString(text.replace("${", "\\${"), Quote.single).with_quotes()


def as_word(text: str) -> str:
    """Quotes the text unless Hydra would read it as it is."""
    return text if _PLAIN_TEXT.fullmatch(text) else quote(text)


def _experiments(value: str) -> str:
    """Hydra takes only text for a group's option, and an empty list for none."""
    if not _BARE.fullmatch(value):
        return value
    names = [name.strip() for name in value.split(",")]
    return ",".join("[]" if name in ("", "null") else as_word(name) for name in names)


def _quote_text(key: str, value: str) -> str:
    """Put text in quotes. What exists on disk decides whether `a,b` is one path or a sweep over two."""
    if value in ("", "null") or _is_hydra_syntax(value) or key in (*GROUPS, "experiment"):
        return value
    parts = value.split(",")
    if "," in value and _exists(value):
        return quote(value)
    if key in _FREE_TEXT_KEYS:
        is_sweep = key in ("data_dir", "dataset.path") and all(map(_exists, parts))
        return ",".join(map(quote, parts)) if is_sweep else quote(value)
    keys = tuple(key.split("."))
    if is_text((*keys, "0") if value.startswith("[") else keys) and _BARE.fullmatch(value.strip("[]")):
        return _FLOAT.sub(lambda number: quote(number[0]), value)
    if _BARE.fullmatch(value) or re.match(r"""\s*([\[{('"]|\w+\(.*\)$)""", value):
        return value
    return ",".join(part if _BARE.fullmatch(part) else quote(part) for part in parts)


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111 (pathlib raises on odd names)


def _is_hydra_syntax(value: str) -> bool:
    return "${" in value or (len(value) > 1 and value[0] == value[-1] and value[0] in "'\"")
