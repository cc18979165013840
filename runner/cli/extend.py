"""`python -m runner extend SWEEP key=value[,value]`: add values to a finished grid."""

import argparse
from collections.abc import Sequence

from runner.cli import main as entry
from runner.cli.flags import Parser, split_settings
from runner.cli.resume import plan_again, use_its_code
from runner.cli.train import exit_status_of, run_with_progress
from runner.records.outputs import SweepFolder, enter_project
from runner.sweep.extend import check_is_grid, extend


def main(arguments: Sequence[str]) -> int:
    parser = Parser("extend", "Add values to a finished grid, and run only the trials that are new.")
    parser.add_argument("sweep", nargs="?", help="a sweep's name or folder (default: the latest)")
    parser.add_argument("--multirun", "-m", action="store_true", help=argparse.SUPPRESS)
    parser.epilog = "Give the further values as key=value or key=a,b."
    words, settings = split_settings(arguments)
    name = parser.parse_args(words).sweep
    if not settings:
        parser.error("give the values to add, as in batch=256")
    folder = SweepFolder.find(name)
    enter_project(folder)
    check_is_grid(folder)
    plan = plan_again(folder)
    use_its_code(folder)
    return exit_status_of(
        run_with_progress(lambda display: extend(folder, plan, settings, display, entry.STARTED))
    )
