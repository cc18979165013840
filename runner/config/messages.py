"""Turns the exceptions of Hydra, OmegaConf and pydantic into short messages."""

import re
from collections.abc import Callable, Iterable

from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import ValidationError

from runner.common.redaction import hide_secrets
from runner.common.text import did_you_mean, first_line
from runner.config.locations import BUILT_IN, yaml_files
from runner.config.yaml_file import read_yaml
from runner.errors import RequestError
from runner.records.result import spell
from runner.spec import GROUPS

# Lists every known setting. It reads many files, so it is called only when a message needs it.
KnownKeys = Callable[[], Iterable[str]]


class SettingError(RequestError):
    """A wrong request that is caused by one setting."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key

    def __reduce__(self) -> tuple[type[RequestError], tuple[str]]:
        return RequestError, (str(self),)  # Hydra's launchers pickle exceptions.


def composition_error(error: Exception, keys: KnownKeys) -> RequestError:
    text = str(error)
    if isinstance(error, MissingConfigException) and error.options is not None:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        hint = did_you_mean(option, error.options)
        if len(error.options) > 12:
            return RequestError(f"There is no {group} '{option}'.{hint} See them with: python -m runner list")
        return RequestError(f"There is no {group} '{option}'.{hint} Choose from {', '.join(error.options)}.")
    if isinstance(error, OverrideParseException):
        override = hide_secrets(error.override)
        key, _, value = override.partition("=")
        if "while evaluating" in text:
            return RequestError(f"Cannot read '{override}': {first_line(error).rpartition(': ')[2]}.")
        return RequestError(
            f"Cannot read '{override}'. Write key=value or key=a,b,c; quote other text: \"{key}='{value}'\""
        )
    if unknown := re.match(r"Could not override '([^']+)'\.\nTo append", text):
        return RequestError(_unknown_key(unknown[1], keys))
    if isinstance(error, MissingMandatoryValue):
        return RequestError(f"The setting '{error.full_key}' needs a value. Add {error.full_key}=...")
    if isinstance(error.__cause__, RequestError):
        return error.__cause__
    if isinstance(error, OmegaConfBaseException) and error.full_key:
        return SettingError(error.full_key, f"{error.full_key}: {first_line(error)}. Correct that value.")
    cause = f" ({first_line(error.__cause__)})" if error.__cause__ else ""
    summary = text.strip().partition("\n\n")[0].partition("\n    full_key")[0]
    return RequestError(hide_secrets(f"{summary or 'The settings do not compose'}{cause}"))


def validation_error(error: ValidationError, keys: KnownKeys) -> RequestError:
    problem = error.errors()[0]
    # Besides keys, a location holds list positions and the names of a union's members.
    key = ".".join(part for part in problem["loc"] if isinstance(part, str) and not re.search(r"[\[(]", part))
    message = problem["msg"].removeprefix("Value error, ")
    if key.startswith("published"):
        place = ".".join(map(str, problem["loc"]))
        advice = "docs/writing-recipes.md lists the keys."
        return SettingError(place, f"The recipe's {place} is wrong: {message}. {advice}")
    if problem["type"] == "extra_forbidden":
        return SettingError(key, _unknown_key(key, keys))
    if problem["type"] == "missing":
        return RequestError(
            f"The setting '{key}' is missing. Add it; a file that takes the place of a built-in one must "
            "hold all of its keys."
        )
    if not key:
        return RequestError(message)
    if problem["type"] in ("model_type", "dict_type"):
        message = f"should hold keys, as in {key}.<key>=<value>"
    message = re.sub(r"^\w+ should", "should", message).partition(", unable to")[0].replace("'", "")
    return SettingError(key, hide_secrets(f"{key}={spell(problem['input'])}: {key} {message}."))


def _unknown_key(key: str, keys: KnownKeys) -> str:
    known = list(keys())
    group, _, name = key.partition(".")
    options = yaml_files([BUILT_IN / "conf" / group]) if group in GROUPS else {}
    if owners := sorted(option for option, file in options.items() if name in read_yaml(file).content):
        return f"This {group} has no setting '{key}'. These have: {group}={', '.join(owners)}."
    # A match by spelling would not lead from `momentum` to `optimizer.momentum`.
    nested = [name for name in known if name.endswith(f".{key}")]
    hint = f" Did you mean '{nested[0]}'?" if nested else did_you_mean(key, known)
    if not hint and group in GROUPS:
        hint = f" To pass a new argument to the {group}, write +{key}=..."
    return f"There is no setting '{key}'.{hint or ' See them all with: python -m runner --help'}"
