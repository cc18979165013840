"""`python -m runner resume [SWEEP]`: finish a sweep that was stopped."""

from collections.abc import Sequence

from runner.cli import main as entry
from runner.cli import tune
from runner.cli.flags import Parser, split_settings
from runner.cli.train import exit_status_of, on_screen
from runner.config.stored import read_changes
from runner.outputs import SweepFolder, enter_project
from runner.sweep.resume import resume

# Where things are and how long to wait. Nothing that changes what a trial learns.
_CHANGEABLE = (
    *("data_dir", "dataset.path", "keras.python", "tracking.uri"),
    *("timeout", "stall_timeout", "checkpoint_every"),
)


def main(arguments: Sequence[str]) -> int:
    parser = Parser("resume", "Skip a sweep's finished trials, and continue the rest from their checkpoints.")
    parser.add_argument("sweep", nargs="?", help="a sweep's name or folder (default: the latest)")
    parser.epilog = f"These settings can be given anew, as key=value: {', '.join(_CHANGEABLE)}."
    words, settings = split_settings(arguments)
    folder = SweepFolder.find(parser.parse_args(words).sweep)
    changes = read_changes(settings, _CHANGEABLE)
    enter_project(folder)
    if folder.tuning_file.exists():
        return tune.resume(folder, settings)
    return exit_status_of(on_screen(lambda screen: resume(folder, changes, screen, entry.STARTED)))
