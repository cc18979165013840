"""Keeping passwords and tokens out of everything that is stored or shown."""

import io
import os
import re
from collections.abc import Callable
from typing import Any

HIDDEN = "***"

_IN_A_URI = [
    re.compile(r"(://[^/\s:@]*:)(?![0-9]+/)\S*(?=@)"),  # user:password@, but not host:port/a@b
    re.compile(r"(https?://)[^/\s:@]+(?=@)"),  # token@
    re.compile(r"([?&;][\w-]*(?:token|password|pwd|secret|key|sig|signature|credential)=)[^&;\s'\"]+", re.I),
]
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|_PASS|_KEY|CREDENTIALS?)(?![A-Z])(?!.*_(FILE|PATH|DIR)$)"
)
# Anything shorter would turn up by chance in names and numbers.
_SHORTEST_SECRET = 8


def hide_secrets(text: str) -> str:
    """A variable's value gives way to its name, so that `resume` can look it up again."""
    return _hiding()(text)


def without_secrets(value: Any) -> Any:
    return _each_text(value, _hiding())


def with_secrets(value: Any) -> Any:
    """Put back the secrets that this process's environment holds."""

    def look_up(text: str) -> str:
        return re.sub(r"\$\{oc\.env:(\w+)\}", lambda found: os.environ.get(found[1], found[0]), text)

    return _each_text(value, look_up)


class HidingStream(io.TextIOWrapper):
    """Unbuffered text for a file descriptor, without the secrets."""

    def __init__(self, descriptor: int) -> None:
        file = io.FileIO(descriptor, "w", closefd=False)
        super().__init__(file, encoding="utf-8", errors="backslashreplace", write_through=True)
        self._hide = _hiding()

    def write(self, text: str) -> int:
        super().write(self._hide(text))
        return len(text)


def _hiding() -> Callable[[str], str]:
    names = (name for name in os.environ if _SECRET_NAME.search(name.upper()))
    secrets = {os.environ[name]: name for name in names if len(os.environ[name]) >= _SHORTEST_SECRET}
    longest_first = sorted(secrets, key=len, reverse=True)

    def hide(text: str) -> str:
        if "://" in text or "=" in text:
            for pattern in _IN_A_URI:
                text = pattern.sub(lambda found: _masked(found, secrets), text)
        for secret in longest_first:
            text = text.replace(secret, f"${{oc.env:{secrets[secret]}}}")
        return text

    return hide


def _masked(found: re.Match[str], secrets: dict[str, str]) -> str:
    secret = found[0][len(found[1]) :]
    return found[0] if secret in secrets or re.fullmatch(r"\$\{oc\.env:\w+\}", secret) else found[1] + HIDDEN


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
