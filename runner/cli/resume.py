"""`python -m runner resume [SWEEP]`: finish a sweep that was stopped."""

from collections.abc import Sequence

from runner.cli import main as entry
from runner.cli import tune
from runner.cli.flags import Parser, parse_hydra_flags, split_settings
from runner.cli.train import exit_status_of, run_with_progress
from runner.config.composer import Composer
from runner.config.plan import Plan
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
    return exit_status_of(
        run_with_progress(lambda display: resume(folder, changes, _plan, display, entry.STARTED))
    )


def _plan(arguments: Sequence[str]) -> Plan:
    flags = parse_hydra_flags(arguments)
    return Plan(Composer(flags.overrides, flags.config_name, flags.config_dir))
