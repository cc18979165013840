"""Where a sweep's trials run. Grids, searches and `resume` all hand their trials to one `Launcher`.

choice.py    picks the launcher from the settings
local.py     this machine, one trial at a time or several
slurm/       a Slurm cluster
plugin.py    a launcher of Hydra's, such as joblib
torchrun.py  the rules for a local trial under the user's own torchrun
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from runner.config.plan import PlannedTrial


class Launcher(Protocol):
    def launch(self, trials: Sequence["PlannedTrial"]) -> None:
        """Run these trials, and return once each has a result."""
