"""`python -m runner compare [SWEEP ...]`: stored sweeps side by side."""

import sys
from collections.abc import Sequence

from runner.analysis import formats, notes
from runner.analysis.comparison import Comparison, compare
from runner.analysis.findings import key_findings
from runner.analysis.latex import as_latex
from runner.analysis.stored import read_sweep
from runner.cli.check import add_check_flags, margin_to_check, print_check, with_margin_flag
from runner.cli.console import make_console
from runner.cli.flags import Parser
from runner.cli.table import print_comparison
from runner.cli.verdict import print_verdict
from runner.errors import RequestError
from runner.records.outputs import SweepFolder

_FORMATS = {"csv": formats.as_csv, "json": formats.as_json, "md": formats.as_markdown, "latex": as_latex}


def main(arguments: Sequence[str]) -> int:
    parser = Parser("compare", "Compare the settings of a sweep, or each of a later sweep with its twin.")
    parser.add_argument("sweeps", nargs="*", metavar="SWEEP", help="a name or folder (default: the latest)")
    parser.add_argument("--format", choices=["table", *_FORMATS], default="table", help="default: table")
    add_check_flags(parser)
    flags = parser.parse_intermixed_args(with_margin_flag(arguments))

    folders = dict.fromkeys(SweepFolder.find(name) for name in flags.sweeps or [None])
    margin = margin_to_check(flags, len(folders))
    comparison = compare([read_sweep(folder) for folder in folders])
    if not comparison.rows:
        paths = " or ".join(str(folder.path) for folder in folders)
        unreadable = [sentence for sweep in comparison.sweeps for sentence in sweep.unreadable]
        none_yet = f"No trial in {paths} has a result yet. Wait for one, or name another sweep."
        raise RequestError("\n".join(unreadable) or none_yet)

    _show(comparison, flags.format)
    return 0 if margin is None else print_check(comparison, margin, to_stderr=flags.format != "table")


def _show(comparison: Comparison, form: str) -> None:
    if form == "table":
        console = make_console()
        print_comparison(console, comparison)
        if len(comparison.sweeps) == 1 and (reproduction := comparison.sweeps[0].record.recipe):
            print_verdict(console, reproduction, comparison)
        return
    sys.stdout.write(_FORMATS[form](comparison))
    if form != "md":
        # Sentences go to stderr, so that a pipe receives only the rows.
        for sentence in [*key_findings(comparison), *notes.sweep_warnings(comparison)]:
            print(sentence, file=sys.stderr)
