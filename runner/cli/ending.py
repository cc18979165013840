"""What shows when a sweep is over: the table, what to be wary of, and where to look next."""

import os
from collections import defaultdict

from rich.console import Console

from runner.cli.table import WIDTH, print_table
from runner.sweep.execute import Outcome
from runner.text import format_command
from runner.tracking import server
from runner.tracking.locations import is_server, sweep_link


def print_ending(console: Console, outcome: Outcome) -> None:
    width = min(WIDTH, console.width)
    if outcome.results:
        console.print()
        console.print(_what_ran(outcome), style="bold", width=width)
        print_table(console, outcome.results, outcome.sweep.keys)
    console.print()
    for note in _notes(outcome):
        console.print(note, style="yellow", width=width)
    how = "Interrupted after" if outcome.sweep.status == "interrupted" else "Took"
    folder = os.path.relpath(outcome.folder.path)
    console.print(f"{how} {outcome.sweep.wall_seconds:,.1f} s in all. Files: {folder}", soft_wrap=True)
    _print_link(console, outcome)


def _what_ran(outcome: Outcome) -> str:
    """What all the trials have in common."""
    described = [
        (
            result.config["model"]["name"],
            result.config["dataset"]["name"],
            "x".join(map(str, result.applied.input_shape or ())),
            result.config["precision"],
            result.environment.chip and f"{result.environment.device} ({result.environment.chip})",
        )
        for result in outcome.results.values()
    ]
    known = [set(filter(None, column)) for column in zip(*described, strict=True)]
    return ", ".join(values.pop() for values in known if len(values) == 1)


def _notes(outcome: Outcome) -> list[str]:
    trials: dict[str, list[str]] = defaultdict(list)
    for number, result in outcome.results.items():
        for sentence in filter(None, [result.reason, *result.warnings]):
            trials[sentence].append(f"#{number}")
    notes = [f"{', '.join(numbers)}: {sentence}" for sentence, numbers in trials.items()]
    if outcome.tracking_problem:
        notes.append(f"MLflow did not get everything, but the files are whole: {outcome.tracking_problem}")
    return notes


def _print_link(console: Console, outcome: Outcome) -> None:
    sweep, uri = outcome.sweep, outcome.sweep.tracking_uri
    if sweep.experiment_id is None:
        return
    if is_server(uri):
        heading, address = "Open it in MLflow:", str(uri)
    elif port := server.running_port(uri):
        heading, address = "Open it in MLflow:", server.address(port)
    else:
        heading = f"Start MLflow with `{format_command(['ui'])}`, and this link opens the sweep:"
        address = server.address(server.next_port(uri))
    console.print(heading, soft_wrap=True)
    console.print(sweep_link(address, sweep), soft_wrap=True)
