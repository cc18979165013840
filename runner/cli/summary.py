"""The summary after a sweep: the comparison, the warnings, and where to find the results."""

import os

from rich.console import Console

from runner.cli.table import print_comparison, print_recommendation, print_sentences
from runner.cli.verdict import print_verdict
from runner.common.text import format_command
from runner.sweep.execute import Outcome
from runner.tracking.links import link_to_sweep


def print_summary(console: Console, outcome: Outcome) -> None:
    console.print()
    print_comparison(console, outcome.comparison, recommend=False)
    if outcome.sweep.recipe:
        print_verdict(console, outcome.sweep.recipe, outcome.comparison)
    print_sentences(console, outcome.notes, "yellow")
    _print_files(console, outcome)
    if link := link_to_sweep(outcome.sweep):
        console.print(f"{link.heading}\n{link.url}", soft_wrap=True)
    stopped = any(result.status in ("interrupted", "killed") for result in outcome.results.values())
    if (stopped and not outcome.comparison.tuning) or outcome.sweep.status == "interrupted":
        console.print(f"To go on: {format_command(['resume', outcome.folder.argument])}", soft_wrap=True)
    print_recommendation(console, outcome.comparison)


def _print_files(console: Console, outcome: Outcome) -> None:
    how = "Interrupted after" if outcome.sweep.status == "interrupted" else "Took"
    folder = os.path.relpath(outcome.folder.path)
    console.print(f"{how} {outcome.sweep.wall_seconds:,.1f} s in all. Files: {folder}", soft_wrap=True)
    if (report := outcome.folder.report_file).is_file():
        console.print(f"Report: {os.path.relpath(report)}", soft_wrap=True)
