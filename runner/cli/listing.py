"""`python -m runner list`: the options that can be chosen by name, or the stored sweeps."""

import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

from runner.cli.flags import Parser
from runner.config.locations import recipe_files, search_folders, yaml_files
from runner.config.zoo import MODELS
from runner.spec import GROUPS

_INDENT = 22


def main(arguments: Sequence[str]) -> int:
    parser = Parser("list", "Show the models, datasets, tasks, experiments, recipes and other options.")
    parser.add_argument("--config-dir", "-cd", help="a further folder of configs")
    parser.add_argument("what", nargs="?", choices=["sweeps"], help="show the stored sweeps instead")
    flags = parser.parse_args(arguments)
    if flags.what:
        from runner.cli.sweep_listing import print_sweeps  # Listing the options must stay quick.

        print_sweeps()
        return 0
    settings, recipes = search_folders(flags.config_dir)
    for group in (*GROUPS, "experiment"):
        files = yaml_files([folder / group for folder in settings])
        _print_options(group, files)
        if group == "model":
            _print_entry("torchvision's", " ".join(sorted(MODELS.keys() - files.keys())))
        print()
    _print_options("recipe", recipe_files(recipes))
    return 0


def _print_options(group: str, files: dict[str, Path]) -> None:
    print(f"{group}=")
    for name in sorted(files):
        text = files[name].read_text(encoding="utf-8-sig", errors="replace")
        _print_entry(name, _first_comment(text) + (_data_and_cost(text) if group == "recipe" else ""))


def _print_entry(name: str, text: str) -> None:
    heading = f"  {name} ".ljust(_INDENT)
    print(textwrap.fill(text, 80, initial_indent=heading, subsequent_indent=" " * _INDENT) or f"  {name}")


def _first_comment(text: str) -> str:
    line = next((line for line in text.splitlines() if "@package" not in line), "")
    return line.lstrip("# ") if line.startswith("#") else ""


def _data_and_cost(text: str) -> str:
    # Search the text, because composing every recipe takes seconds and one broken file would stop the list.
    patterns = {"Data": r"override dataset: *(\w+)", "Cost": r"^ +cost: *['\"]?(.+?)[.'\"]*$"}
    found = {label: re.search(pattern, text, re.MULTILINE) for label, pattern in patterns.items()}
    return "".join(f" {label}: {match[1]}." for label, match in found.items() if match)
