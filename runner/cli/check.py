"""`compare --check` in the terminal."""

import math
import sys

from runner.analysis.check import check
from runner.analysis.comparison import Comparison
from runner.errors import RequestError


def read_margin(text: str) -> float:
    try:
        margin = float(text)
    except ValueError:
        margin = math.nan
    if not 0 <= margin < math.inf:
        raise RequestError(f"margin={text}: the margin is a share of 0 or more, such as 0.05 for 5%.")
    return margin


def print_check(comparison: Comparison, margin: float, is_piped: bool) -> int:
    """Returns the exit status. With `is_piped`, standard output holds rows, and gets no sentence."""
    found = check(comparison, margin)
    sys.stdout.flush()
    lines = ["", *found.remarks, *found.failures, found.headline]
    print(*lines, sep="\n", file=sys.stderr if is_piped else sys.stdout)
    return 0 if found.passed else 1
