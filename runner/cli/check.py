"""`compare --check`: its flags, and its verdict in the terminal."""

import argparse
import math
import sys
from collections.abc import Sequence

from runner.analysis.check import check
from runner.analysis.comparison import Comparison
from runner.errors import RequestError


def add_check_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="exit 1 if a trial is worse than its twin")
    parser.add_argument("--margin", help="the smallest difference that matters (default: the first sweep's)")


def with_margin_flag(arguments: Sequence[str]) -> list[str]:
    """Accepts `margin=0.1`, which is how settings are written, for `--margin=0.1`."""
    return [f"--{word}" if word.startswith("margin=") else word for word in arguments]


def given_margin(flags: argparse.Namespace, sweeps: int) -> float | None:
    if flags.check and sweeps < 2:
        raise RequestError("--check needs two different sweeps, as in: compare before after --check")
    if flags.margin is None:
        return None
    try:
        margin = float(flags.margin)
    except ValueError:
        margin = math.nan
    if not 0 <= margin < math.inf:
        raise RequestError(f"margin={flags.margin}: give a share of 0 or more, such as 0.05 for 5%.")
    return margin


def print_check(comparison: Comparison, to_stderr: bool) -> int:
    """Returns the exit status."""
    found = check(comparison, comparison.margin)
    sys.stdout.flush()
    lines = ["", *found.remarks, *found.failures, found.headline]
    print(*lines, sep="\n", file=sys.stderr if to_stderr else sys.stdout)
    return 0 if found.passed else 1
