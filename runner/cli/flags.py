"""Parses the command line: Hydra's flags for training, and the flags of the other commands."""

import argparse
import os
import re
from collections.abc import Sequence
from typing import NoReturn

from runner.common.text import format_command
from runner.errors import RequestError
from runner.version import __version__


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str = "", description: str | None = None, add_help: bool = True) -> None:
        super().__init__(format_command(command.split()), description=description, add_help=add_help)

    def error(self, message: str) -> NoReturn:
        raise RequestError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help")


def split_settings(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Splits off the key=value settings. A folder or a sweep with `=` in its name is not a setting."""

    def is_folder(word: str) -> bool:
        return any(map(os.path.isdir, (word, f"outputs/{word}")))

    settings = [word for word in arguments if re.match(r"[+\w.]+=", word) and not is_folder(word)]
    return [word for word in arguments if word not in settings], settings


def hydra_parser() -> Parser:
    """Hydra's flags. Its own parser refuses overrides on both sides of a flag, and fails on Python 3.14."""
    parser = Parser(add_help=False)
    add = parser.add_argument
    add("overrides", nargs="*", help="key=value; use dots for nested keys")
    add("--help", "-h", action="store_true", help="Show the commands and settings")
    add("--hydra-help", action="store_true", help="Show Hydra's flags and groups")
    add("--version", action="version", version=f"runner {__version__}", help="Show the version")
    add("--multirun", "-m", action="store_true", help="Run a sweep; implied by a value such as a,b")
    add("--run", "-r", action="store_true", help="Train; the default")
    add("--cfg", "-c", choices=["job", "hydra", "all"], help="Print the config instead: job, hydra or all")
    add("--resolve", action="store_true", help="With --cfg, resolve interpolations")
    add("--package", "-p", help="With --cfg, print only this part")
    add("--config-name", "-cn", help="The primary config, in place of config.yaml")
    add("--config-dir", "-cd", "--config-path", "-cp", help="A folder of configs that win over all others")
    add("--shell-completion", "-sc", action="store_true", help="Tab completion: -sc install=bash")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    add("--info", "-i", nargs="?", const="all", choices=topics, help=f"Print {', '.join(topics)}")
    return parser


def parse_hydra_flags(arguments: Sequence[str]) -> argparse.Namespace:
    flags, unknown = hydra_parser().parse_known_intermixed_args(arguments)
    if unknown:
        flag, _, value = unknown[0].partition("=")
        raise RequestError(
            f"There is no flag {flag}. Settings have no dashes: {flag.lstrip('-')}={value or '...'}. "
            "See them with: python -m runner --help"
        )
    return flags
