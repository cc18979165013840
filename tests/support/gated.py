"""Hooks with which a test holds a trial at a known point."""

import time
from pathlib import Path


def gate(folder, trial=None):
    """Overrides: each trial, or this one, crawls until the file `folder/open` exists."""
    which = () if trial is None else (f"+hooks.gate.trial={trial}",)
    return ("+hooks.gate._target_=tests.support.gated.Gate", f"+hooks.gate.folder={folder}", *which)


class Gate:
    """It slows the steps rather than stopping them, so that the trial can still be asked to stop."""

    def __init__(self, folder, trial=None):
        self._folder, self._trial = Path(folder), trial

    def step(self, trial):
        if self._trial in (None, int(trial.folder.name)) and not (self._folder / "open").exists():
            (self._folder / f"reached-{trial.folder.name}").touch()
            time.sleep(0.5)
