"""`python -m runner compare [SWEEP ...]`: stored sweeps side by side."""

import hashlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from runner.analysis import formats, notes
from runner.analysis.comparison import Comparison, compare
from runner.analysis.findings import key_findings
from runner.analysis.latex import as_latex
from runner.analysis.stored import StoredSweep, read_machine_report, read_sweep
from runner.cli.check import add_check_flags, given_margin, print_check, with_margin_flag
from runner.cli.console import make_console
from runner.cli.flags import Parser
from runner.cli.table import print_comparison, print_sentences
from runner.cli.verdict import print_verdict
from runner.errors import RequestError
from runner.records.outputs import OUTPUTS, SweepFolder

_FORMATS = {"csv": formats.as_csv, "json": formats.as_json, "md": formats.as_markdown, "latex": as_latex}
_SUFFIXES = {".csv": "csv", ".json": "json", ".md": "md", ".tex": "latex", ".html": "html", ".htm": "html"}
_PAGES = OUTPUTS / "comparisons"
_MAX_NAME_BYTES = 120


def main(arguments: Sequence[str]) -> int:
    parser = Parser("compare", "Compare the settings of a sweep, or each of a later sweep with its twin.")
    parser.add_argument(
        "sweeps",
        nargs="*",
        metavar="SWEEP",
        help="a name, a folder or the file of `doctor --report` (default: the latest)",
    )
    parser.add_argument("--format", choices=["table", "html", *_FORMATS], help="default: table, or FILE's")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write to this file")
    add_check_flags(parser)
    flags = parser.parse_intermixed_args(with_margin_flag(arguments))
    form = flags.format or (_SUFFIXES.get(flags.out.suffix.lower(), "table") if flags.out else "table")
    if flags.out and form == "table":
        parser.error(f"--out needs a --format out of html, {', '.join(_FORMATS)}")

    folders = dict.fromkeys(map(_find, flags.sweeps or [None]))
    margin = given_margin(flags, len(folders))
    comparison = compare(list(map(_read, folders)), margin)
    if not comparison.rows:
        paths = " or ".join(str(folder.path) for folder in folders)
        unreadable = [sentence for sweep in comparison.sweeps for sentence in sweep.unreadable]
        none_yet = f"No trial in {paths} has a result yet. Wait for one, or name another sweep."
        raise RequestError("\n".join(unreadable) or none_yet)

    if form == "table":
        _print_table(comparison)
    elif form == "html":
        print(f"Report: {_write_page(comparison, flags.out or _page_file(comparison))}")
    else:
        _write_rows(comparison, form, flags.out)
    return print_check(comparison, to_stderr=form != "table") if flags.check else 0


def _find(name: str | None) -> SweepFolder:
    """The file of `doctor --report` stands for the folder of its sweep."""
    if name and os.path.isfile(name):  # noqa: PTH113 (pathlib raises on a long name)
        return SweepFolder(Path(name).resolve())
    return SweepFolder.find(name)


def _read(folder: SweepFolder) -> StoredSweep:
    return read_machine_report(folder.path) if folder.path.is_file() else read_sweep(folder)


def _print_table(comparison: Comparison) -> None:
    console = make_console()
    print_comparison(console, comparison)
    first, *others = comparison.sweeps
    if others:
        _print_pages(console, comparison)
        return
    if first.record.recipe:
        print_verdict(console, first.record.recipe, comparison)
    if first.folder.report_file.is_file():
        console.print(f"Report: {os.path.relpath(first.folder.report_file)}", soft_wrap=True)


def _print_pages(console: Console, comparison: Comparison) -> None:
    from runner.tracking.links import link_to_comparison

    try:
        console.print(f"Report: {_write_page(comparison, _page_file(comparison))}", soft_wrap=True)
    except RequestError as error:  # The table was what was asked for, so the command still succeeds.
        print_sentences(console, [str(error)], "yellow")
    if not any(sweep.is_machine_report for sweep in comparison.sweeps):  # MLflow has no runs of one.
        link = link_to_comparison([sweep.folder for sweep in comparison.sweeps])
        console.print(link.heading, link.url, sep="\n", soft_wrap=True)


def _page_file(comparison: Comparison) -> Path:
    """The same sweeps always get the same file, and other sweeps never do."""
    paths = [sweep.folder.path for sweep in comparison.sweeps]
    name = os.fsencode("_vs_".join(path.name for path in paths))[:_MAX_NAME_BYTES].decode(errors="ignore")
    return _PAGES / f"{name}_{hashlib.sha256(repr(paths).encode()).hexdigest()[:4]}.html"


def _write_page(comparison: Comparison, file: Path) -> Path:
    from runner.analysis.report.page import render

    _write(file, render(comparison, file.parent))
    return file


def _write_rows(comparison: Comparison, form: str, file: Path | None) -> None:
    if file:
        _write(file, _FORMATS[form](comparison))
    else:
        sys.stdout.write(_FORMATS[form](comparison))
    if form != "md":
        # Sentences go to stderr, so that a pipe receives only the rows.
        for sentence in [*key_findings(comparison), *notes.sweep_warnings(comparison)]:
            print(sentence, file=sys.stderr)


def _write(file: Path, text: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8", errors="replace", newline="")
    except OSError as error:
        raise RequestError(f"Cannot write {file}: {error.strerror}. Name another file with --out.") from None
