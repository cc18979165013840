"""`python -m runner tune [overrides]`: find the fastest setting that fits."""

import argparse
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from runner.cli import main as entry
from runner.cli.flags import Parser
from runner.common.redaction import with_secrets
from runner.config.tune_request import Goal, TuneRequest
from runner.records.outputs import SweepFolder

if TYPE_CHECKING:
    from runner.sweep.execute import Display, Outcome

_DESCRIPTION = """\
Find the largest batch that fits in memory, and the fastest setting that does,
by short runs over batch, accumulation, precision and activations. A key that
you set stays fixed; a list such as batch=32,64,128 narrows the choice. Besides
the settings of training, such as model and memory_limit, it takes:

  objective=energy    the fewest joules per sample instead; or power, for watts
  effective_batch=N   batch times accumulation must equal N
  time_budget=S       seconds for the whole search (default: {budget:g})

Example: python -m runner tune model=resnet18 memory_limit=2GB"""


def main(arguments: Sequence[str]) -> int:
    request = _request(arguments)
    # Imported here so that help and a mistyped key stay quick.
    from runner.tune.execute import tune

    return _run_with_progress(lambda display: tune(request, ["tune", *arguments], display, entry.STARTED))


def resume(folder: SweepFolder, changes: Sequence[str]) -> int:
    changed = {change.partition("=")[0] for change in changes}
    stored = [
        word for word in with_secrets(folder.read().arguments[1:]) if word.partition("=")[0] not in changed
    ]
    request = _request([*stored, *changes])
    from runner.tune import execute

    return _run_with_progress(lambda display: execute.resume(request, folder, display, entry.STARTED))


def _request(arguments: Sequence[str]) -> TuneRequest:
    parser = Parser("tune", _DESCRIPTION.format(budget=Goal().time_budget))
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as for training")
    parser.add_argument("--config-name", "-cn", help="the primary config, in place of config.yaml")
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp", help="a folder of your own configs")
    parser.add_argument("--multirun", "-m", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_intermixed_args(arguments)
    return TuneRequest(flags.overrides, flags.config_name, flags.config_dir)


def _run_with_progress(search: Callable[["Display"], "Outcome"]) -> int:
    from runner.cli.console import make_console
    from runner.cli.summary import print_summary
    from runner.cli.tune_progress import TuneProgressDisplay

    console = make_console()
    with TuneProgressDisplay(console) as display:
        outcome = search(display)
    print_summary(console, outcome)
    if outcome.sweep.status == "interrupted":
        raise KeyboardInterrupt
    # `tune` expects some settings to be too large, too slow or unstable, so only an error fails it.
    tuning = outcome.comparison.tuning
    has_error = any(result.status == "error" for result in outcome.results.values())
    return 0 if tuning and tuning.command and not has_error else 1
