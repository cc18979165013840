"""From overrides as people type them to what Hydra's grammar takes."""

from collections.abc import Iterable

from hydra.core.override_parser.types import Quote, QuotedString

from runner.errors import RequestError
from runner.spec import GROUPS
from runner.text import hide_passwords

# Their values are free text: a comma is no sweep, and `1.10` is no number.
_TEXT_KEYS = {
    "data_dir",
    "dataset.path",
    "offload.dir",
    "tracking.uri",
    "tracking.experiment",
    "hydra.sweep.dir",
    "hydra.run.dir",
}


def tidy(overrides: Iterable[str]) -> list[str]:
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
            raise RequestError(f"'{override}' is not a setting. Write key=value, with no spaces around '='.")
        if key in _TEXT_KEYS and value not in ("", "null") and not _is_hydra_syntax(value):
            override = f"{key}={quote(value)}"
        elif key in GROUPS and value in ("", "null"):
            raise RequestError(f"{key} cannot be empty. See the options with: python -m runner list")
        if by_key.setdefault(key, override) != override:
            both = hide_passwords(f"{by_key[key]} and {override}")
            raise RequestError(f"{key} is given twice: {both}. Keep one, or sweep with {key}=a,b.")
    return list(by_key.values())


def quote(text: str) -> str:
    return QuotedString(text.replace("${", "\\${"), Quote.single).with_quotes()


def _is_hydra_syntax(value: str) -> bool:
    return "${" in value or (len(value) > 1 and value[0] == value[-1] and value[0] in "'\"")
