"""Keeps passwords and tokens out of everything that is stored or shown, and leaves other text alone."""

import io
import os
import re
from collections.abc import Callable
from typing import Any

HIDDEN = "***"

# In each pattern, group 1 stays and the rest of the match is hidden.
_USER_AND_PASSWORD = re.compile(r"(://[^/\s:@\[]*:)(?![0-9]+(?:[/\"]|\?\w+=))\S*(?=@)")  # Not host:port/a@b.
_TOKEN_AS_USER = re.compile(r"(https?://)[^/\s:@?\"]+(?=@)")
_QUERY_PARAMETER = re.compile(
    r"([?&;]([\w-]*(?:token|password|pwd|secret|key|sig|signature|credential))=)([^&;\s'\"]+)", re.I
)

_SECRET_VARIABLE = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|_PASS|_KEY|CREDENTIALS?)(?![A-Z])(?!.*_(FILE|PATH|DIR|NAME|TYPE)$)"
)
# Machine learning has other uses for "key" and "token": MODEL_KEY, sort_key, PAD_TOKEN.
_AMBIGUOUS_NAME = re.compile(r".KEY|(PAD|EOS|BOS|UNK|SEP|CLS|MASK|STOP|START|END|SPECIAL|MAX)_?TOKEN")
_CERTAIN_NAME = re.compile(
    r"SECRET|PASS|CREDENTIAL|(API|ACCESS|ACCOUNT|APP|AUTH|ENCRYPTION|LICENSE|MASTER|PRIVATE|SIGNING)[_-]?KEY"
)
# A long unbroken run of letters and digits, the two interleaved, or a UUID.
_LOOKS_GENERATED = re.compile(r"[a-z0-9]{16}|[a-z][0-9]+[a-z]+[0-9]|[0-9a-f]{8}(-[0-9a-f]{4}){3}", re.I)
# A shorter value would turn up by chance in names and numbers.
MIN_SECRET_LENGTH = 8


def hide_secrets(text: str) -> str:
    """Mask passwords in URIs, and replace a secret variable's value with a reference to the variable."""
    return _redactor()(text)


def without_secrets(value: Any) -> Any:
    """Apply `hide_secrets` to every string in nested dicts and lists."""
    return map_strings(value, _redactor())


def with_secrets(value: Any) -> Any:
    """Put back the secrets that this process's environment holds."""

    def look_up(text: str) -> str:
        return re.sub(r"\$\{oc\.env:(\w+)\}", lambda found: os.environ.get(found[1], found[0]), text)

    return map_strings(value, look_up)


class HidingStream(io.TextIOWrapper):
    """An unbuffered text stream that hides secrets in what it writes to a file descriptor."""

    def __init__(self, descriptor: int) -> None:
        file = io.FileIO(descriptor, "w", closefd=False)
        super().__init__(file, encoding="utf-8", errors="backslashreplace", write_through=True)
        self._hide = _redactor()

    def write(self, text: str) -> int:
        super().write(self._hide(text))
        return len(text)


def _redactor() -> Callable[[str], str]:
    """A function that hides the secrets that are in the environment now."""
    variables = {value: name for name, value in os.environ.items() if _is_secret_variable(name, value)}
    values = re.compile("|".join(map(_pattern_for, sorted(variables, key=len, reverse=True))))

    def mask(found: re.Match[str]) -> str:
        secret = found[0][len(found[1]) :]
        is_variable = secret in variables or re.fullmatch(r"\$\{oc\.env:\w+\}", secret)
        return found[0] if is_variable else found[1] + HIDDEN

    def hide(text: str) -> str:
        if "://" in text or "=" in text:
            text = _TOKEN_AS_USER.sub(mask, _USER_AND_PASSWORD.sub(mask, text))
            text = _QUERY_PARAMETER.sub(lambda m: m[0] if _is_ordinary(m[2], m[3]) else mask(m), text)
        return values.sub(lambda found: f"${{oc.env:{variables[found[0]]}}}", text) if variables else text

    return hide


def _is_secret_variable(name: str, value: str) -> bool:
    if len(value) < MIN_SECRET_LENGTH or not _SECRET_VARIABLE.search(name.upper()):
        return False
    # GOOGLE_APPLICATION_CREDENTIALS, for one, names the file that holds the secret.
    is_path = value.startswith("/") and os.path.exists(value)  # noqa: PTH110 (pathlib raises on odd names)
    return not is_path and not _is_ordinary(name, value)


def _is_ordinary(name: str, value: str) -> bool:
    """Where the name may or may not mean a secret, the value decides."""
    is_ambiguous = _AMBIGUOUS_NAME.search(name.upper()) and not _CERTAIN_NAME.search(name.upper())
    return bool(is_ambiguous) and not _LOOKS_GENERATED.search(value)


def _pattern_for(secret: str) -> str:
    """A password that is a plain word or number matches only whole: `postgres`, but not in `postgresql`."""
    if secret.isalnum() and not _LOOKS_GENERATED.search(secret):
        return rf"(?:(?<![^\W_])(?<![0-9]\.)|(?<=\\[nrt])){re.escape(secret)}(?![^\W_])"
    return re.escape(secret)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Change every string in nested dicts and lists."""
    if isinstance(value, dict):
        return {key: map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
