"""`repeats=auto`: repeating the settings whose speed has no verdict yet.

It keeps no state. The stored results say what is to run next, so `resume` and `extend` go on in the same way.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from runner.analysis.comparison import compare
from runner.analysis.stored import read_sweep
from runner.analysis.undecided import further_repeats
from runner.common.redaction import with_secrets
from runner.config.plan import PlannedTrial
from runner.config.stored import stored_spec
from runner.records.outputs import SweepFolder
from runner.records.result import Sweep
from runner.sweep.launchers import Launcher

T = TypeVar("T")


def repeat_undecided(
    folder: SweepFolder,
    sweep: Sweep,
    launcher: Launcher,
    say: Callable[[str], None],
    planned: Sequence[PlannedTrial] = (),
) -> None:
    """Call it once the other trials have run. Hydra's launchers need the overrides in `planned`."""
    known = {trial.number: trial for trial in planned}
    while numbers := to_repeat(folder):
        first = max(folder.numbers()) + 1
        # A swept setting stays as it is, or the repeat would count for another row and never for its own.
        changes = {key: value for key, value in with_secrets(sweep.changes).items() if key not in sweep.keys}
        originals = [known.get(n) or PlannedTrial(n, stored_spec(folder.trial(n), changes)) for n in numbers]
        trials = [trial._replace(number=number) for number, trial in enumerate(originals, first)]
        for trial in trials:
            folder.trial(trial.number).write_config(trial.spec.as_config())
        sweep.trials = len(folder.numbers())
        folder.write(sweep)
        say(f"Some speeds are undecided, so {len(trials)} more trials follow.")
        launcher.launch(trials)


def to_repeat(folder: SweepFolder) -> list[int]:
    """The trials to run once more, in order. None while any trial lacks a result."""
    stored = read_sweep(folder, with_curves=False)
    if len(stored.trials) < len(folder.numbers()):
        return []
    further = further_repeats(compare([stored]))
    # A seed that `extend` added has fewer runs than the others, and only catches up with them.
    return in_turns(
        {own[0].number: row.repeats + count - len(own) for row, count in further.items() for own in row.runs}
    )


def in_turns(counts: Mapping[T, int]) -> list[T]:
    """Each key that often, in rounds that go forwards and backwards in turn."""
    rounds = (
        [key for key in counts if counts[key] > done] for done in range(max(counts.values(), default=0))
    )
    return [key for done, keys in enumerate(rounds) for key in (keys[::-1] if done % 2 else keys)]
