"""`python -m runner [overrides]`: train one trial or a sweep."""

import argparse
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from runner.cli import main as entry
from runner.cli.flags import hydra_parser, parse_hydra_flags
from runner.common.text import as_started
from runner.config.composer import Composer, explaining
from runner.config.plan import Plan
from runner.errors import RequestError
from runner.records.result import Result

if TYPE_CHECKING:
    from runner.sweep.execute import Display, Outcome


def main(arguments: Sequence[str]) -> int:
    flags = parse_hydra_flags(arguments)
    composer = Composer(flags.overrides, flags.config_name, flags.config_dir)
    if _only_prints(flags):
        _show(flags, composer)
        return 0
    return exit_status_of(_train(Plan(composer), arguments, entry.STARTED, quiet=False))


def train_from_python(arguments: Sequence[str], quiet: bool) -> list[Result]:
    started = time.monotonic()
    flags = parse_hydra_flags(arguments)
    if _only_prints(flags):
        raise RequestError("runner.run() only trains. Use --help, --cfg and --info on the command line.")
    entry.close_abandoned_sweeps(quiet)
    plan = Plan(Composer(flags.overrides, flags.config_name, flags.config_dir))
    return list(_train(plan, arguments, started, quiet).results.values())


def exit_status(results: Iterable[Result]) -> int:
    """`oom` and `unsupported` are results rather than failures, provided that some trial is `ok`."""
    statuses = {result.status for result in results}
    return 0 if "ok" in statuses and statuses <= {"ok", "oom", "unsupported"} else 1


def exit_status_of(outcome: "Outcome") -> int:
    return 1 if outcome.sweep.verdict == "differs" else exit_status(outcome.results.values())


def _train(plan: Plan, arguments: Sequence[str], started: float, quiet: bool) -> "Outcome":
    # Imported here so that help and a mistyped key stay quick.
    from runner.sweep.execute import execute

    return run_with_progress(lambda display: execute(plan, arguments, display, started), quiet)


def run_with_progress(sweep: Callable[["Display"], "Outcome"], quiet: bool = False) -> "Outcome":
    from runner.cli.console import make_console
    from runner.cli.progress import ProgressDisplay
    from runner.cli.summary import print_summary

    console = make_console(quiet)
    with ProgressDisplay(console) as display:
        outcome = sweep(display)
    print_summary(console, outcome)
    if outcome.sweep.status == "interrupted":
        raise KeyboardInterrupt
    return outcome


def _only_prints(flags: argparse.Namespace) -> bool:
    return bool(flags.help or flags.hydra_help or flags.cfg or flags.info or flags.shell_completion)


def _show(flags: argparse.Namespace, composer: Composer) -> None:
    hydra, name = composer.hydra, composer.name
    with explaining():
        if flags.shell_completion:
            hydra.shell_completion(name, composer.overrides)
        elif flags.hydra_help:
            hydra.hydra_help(name, hydra_parser(), flags)
        elif flags.help:
            print(as_started(composer.help(flags.resolve)), end="")
        elif flags.info:
            hydra.show_info(flags.info, name, Plan(composer).trial_overrides()[0])
        else:
            for number, overrides in enumerate(Plan(composer).trial_overrides()):
                print("---\n" if number else "", end="")
                hydra.show_cfg(name, overrides, flags.cfg, flags.package, flags.resolve)
