"""`python -m runner resume [SWEEP]`: finish a sweep that was stopped."""

import os
import sys
from collections.abc import Sequence

from runner.cli import main as entry
from runner.cli import tune
from runner.cli.flags import Parser, parse_hydra_flags, split_settings
from runner.cli.train import exit_status_of, run_with_progress
from runner.cli.trained import shown_path
from runner.common import own_code
from runner.config.composer import Composer
from runner.config.plan import Plan
from runner.config.rerunning import STORED
from runner.config.stored import read_changes
from runner.records.outputs import SweepFolder, enter_project
from runner.spec.trial import CHANGEABLE
from runner.sweep.launchers.torchrun import follow_unless_first
from runner.sweep.resume import MORE_TRIALS, resume

_CHANGEABLE = (*CHANGEABLE, MORE_TRIALS)


def main(arguments: Sequence[str]) -> int:
    parser = Parser("resume", "Skip a sweep's finished trials, and continue the rest from their checkpoints.")
    parser.add_argument("sweep", nargs="?", help="a sweep's name or folder (default: the latest)")
    parser.epilog = f"These settings can be given anew, as key=value: {', '.join(_CHANGEABLE)}."
    words, settings = split_settings(arguments)
    name = parser.parse_args(words).sweep
    follow_unless_first()
    folder = SweepFolder.find(name)
    changes = read_changes(settings, _CHANGEABLE)
    enter_project(folder)
    if folder.tuning_file.exists():
        return tune.resume(folder, settings)
    use_its_code(folder)
    return exit_status_of(
        run_with_progress(lambda display: resume(folder, changes, plan_again, display, entry.STARTED))
    )


def plan_again(folder: SweepFolder) -> Plan:
    """The sweep's request, composed with the YAML that it stored."""
    sweep = folder.read()
    if sweep.origin:
        return Plan(Composer(sweep.origin.overrides, STORED, stored=folder.conf_dir))
    flags = parse_hydra_flags(sweep.arguments)
    return Plan(Composer(flags.overrides, flags.config_name, flags.config_dir, stored=folder.conf_dir))


def use_its_code(folder: SweepFolder) -> None:
    """A sweep that `rerun` or `continue` began goes on with the same stored code."""
    if folder.code_dir.is_dir():
        print(f"It runs the code that is stored in {shown_path(folder.code_dir)}.", file=sys.stderr)
        os.environ[own_code.IMPORT_FROM] = str(folder.code_dir)
