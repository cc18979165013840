"""Running under the user's own torchrun, which starts this command once per rank of a single trial.

Rank 0 runs the command as usual, and its trial's process joins the process group. The other ranks only train.
"""

import os
import sys
from collections.abc import Sequence

from runner.common.targets import finding_runner
from runner.errors import RequestError
from runner.spec import Spec
from runner.spec.torchrun import is_follower, world_size


def follow_unless_first() -> None:
    """On any rank but 0, replace this process with one that only trains."""
    if is_follower():
        command = [sys.executable, "-P", "-u", "-m", "runner.trial.rank"]
        os.execve(sys.executable, command, os.environ | finding_runner())


def check_one_trial(specs: Sequence[Spec], is_local: bool) -> None:
    if (size := world_size()) is None:
        return
    if len(specs) != 1 or not is_local:
        raise RequestError(
            "Under torchrun a command trains exactly one trial, with no sweep, search or launcher. "
            "For those, leave torchrun out and give processes=N."
        )
    if specs[0].processes != size:
        raise RequestError(f"The trial has processes={specs[0].processes}, but torchrun started {size}.")
