"""`python -m runner rerun TRIAL [overrides]`: a new sweep from a trial's stored settings and code."""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from runner.analysis.provenance import changes_since
from runner.analysis.ranking import find_trial
from runner.cli import main as entry
from runner.cli.flags import Parser, split_settings
from runner.cli.train import exit_status_of, run_with_progress
from runner.cli.trained import shown_path
from runner.common import own_code
from runner.common.redaction import without_secrets
from runner.common.text import some_of
from runner.config.composer import Composer
from runner.config.plan import Plan
from runner.config.rerunning import STORED, write_configs
from runner.config.stored import stored_spec
from runner.errors import RequestError
from runner.records.outputs import SweepFolder, TrialFolder, enter_project
from runner.records.result import Origin
from runner.spec import Spec
from runner.sweep.execute import execute
from runner.sweep.source import Source


def main(arguments: Sequence[str]) -> int:
    parser = Parser("rerun", "Train a stored trial again, in a new sweep. Overrides may sweep: seed=0,1,2.")
    trial, settings = parse(parser, arguments)
    return run("rerun", trial, settings, lambda plan: list(_caveats(trial, plan)))


def _caveats(trial: TrialFolder, plan: Plan) -> Iterator[str]:
    with suppress(RequestError):  # A trial that was copied alone has no sweep.
        origin = SweepFolder(trial.path.parent).read().origin
        if origin and origin.command == "continue":
            yield (
                f"That trial went on from {origin.trial}. This trains its last settings from the start, "
                "which gives the same result only if the rate was constant throughout."
            )
    if len(folds := {spec.dataset.fold for spec in plan.specs}) == 1 and None not in folds:
        yield "This is one fold. dataset.fold=null runs them all."


def parse(parser: Parser, arguments: Sequence[str]) -> tuple[TrialFolder, list[str]]:
    parser.add_argument("trial", metavar="TRIAL", help="a trial's folder, or a sweep for its best trial")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings to change")
    parser.add_argument("--multirun", "-m", action="store_true", help=argparse.SUPPRESS)
    parser.epilog = "It runs the code that the trial stored. code=current runs today's files instead."
    flags = parser.parse_intermixed_args(arguments)
    if split_settings([flags.trial])[1]:
        parser.error("give the trial first, and then the settings")
    return find_trial(flags.trial), flags.overrides


def run(
    command: Literal["rerun", "continue"],
    trial: TrialFolder,
    settings: Sequence[str],
    check: Callable[[Plan], list[str]],
) -> int:
    """`check` may refuse the plan, or return sentences to say before it runs."""
    enter_project(SweepFolder(trial.path.parent))
    overrides = [word for word in settings if not word.startswith("code=")]
    with_code, sentence = _choose_code(trial, [word for word in settings if word not in overrides])
    if with_code:
        os.environ[own_code.IMPORT_FROM] = str(trial.code_dir)  # The checks before the first trial need it.
    origin = Origin(command=command, trial=shown_path(trial.path), overrides=without_secrets(overrides))
    arguments = [command, origin.trial, *settings]
    with tempfile.TemporaryDirectory() as scratch:
        write_configs(_as_it_ran(trial), Path(scratch))
        plan = Plan(Composer(overrides, STORED, stored=Path(scratch)))
        print(sentence, *check(plan), sep="\n", file=sys.stderr)
        source = Source(trial, origin, with_code)
        outcome = run_with_progress(lambda display: execute(plan, arguments, display, entry.STARTED, source))
    if original := trial.read_result():
        changes = (
            change for result in outcome.results.values() for change in changes_since(original, result)
        )
        for change in dict.fromkeys(changes):
            print(f"Since {origin.trial}, {change}.", file=sys.stderr)
    return exit_status_of(outcome)


def _as_it_ran(trial: TrialFolder) -> Spec:
    spec, result = stored_spec(trial, {}), trial.read_result()
    if spec.parallel > 1 and not spec.threads and result:
        # It had a share of the cores, and the number of threads decides the rounding.
        return spec.model_copy(update={"threads": result.applied.threads})
    return spec


def _choose_code(trial: TrialFolder, given: Sequence[str]) -> tuple[bool, str]:
    """Whether to run the stored code, and a sentence that says so."""
    name, result = shown_path(trial.path), trial.read_result()
    if not set(given) <= {"code=stored"} and set(given) != {"code=current"}:
        raise RequestError(f"{' '.join(given)}: give code=stored or code=current.")
    if "code=current" in given:
        return False, f"From {name}, with today's code."
    if not (trial.code_dir.is_dir() or (result and result.provenance)):
        return False, f"{name} was stored without its code, so this runs today's."
    if missing := trial.missing_code():
        raise RequestError(
            f"{name} does not hold {some_of(missing)} as it ran. Restore its code/ folder, "
            "or add code=current to run today's files."
        )
    if files := list(own_code.checksums(trial.code_dir)):
        return True, f"From {name}, with its stored {some_of(files)}."
    return False, f"From {name}."
