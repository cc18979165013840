"""Keeping the weights of the best evaluation until they become best.pt.

They wait in a stash, a file that is named after their step. It costs no memory, and it is not forced to the
disk until a resume.pt refers to it. That one stash is kept beside any later one, since a resumed trial may
never get as good again.
"""

import os
from pathlib import Path

from runner.backends.base import Backend
from runner.errors import warn
from runner.records.files import link_or_copy, writing
from runner.records.outputs import TrialFolder
from runner.trial.state import BestEvaluation, TrainState


class BestWeights:
    def __init__(self, folder: TrialFolder, backend: Backend, state: TrainState) -> None:
        self._folder, self._backend, self._state = folder, backend, state
        self._is_leader = backend.process_group.is_leader
        # The stash that resume.pt refers to.
        self._saved = self._stash()
        if state.best and state.best.is_last:  # A finished trial is trained on.
            self.keep(BestEvaluation(state.best.steps, state.best.score))
        if self._saved and not backend.process_group.broadcast(self._saved.exists()):
            warn("The weights of the best evaluation before the resume are gone, so it does not count.")
            self._saved = state.best = None

    def keep(self, evaluation: BestEvaluation) -> None:
        """Call it while the model holds the weights that were evaluated."""
        self._state.best = evaluation
        if self._is_leader and (stash := self._stash()):
            with writing(stash):
                self._backend.stash_weights(stash)
        self._remove_all_but(self._stash(), self._saved)

    def secure(self) -> None:
        """Call it before resume.pt is written."""
        if self._is_leader and (stash := self._stash()):
            with writing(stash), stash.open("rb") as file:
                os.fsync(file.fileno())

    def release_earlier(self) -> None:
        """Call it once resume.pt is written."""
        self._saved = self._stash()
        self._remove_all_but(self._saved)

    def copy_to(self, folder: Path) -> None:
        """For a resume.pt in that folder."""
        if stash := self._stash():
            link_or_copy(stash, folder / stash.name)

    def publish(self) -> None:
        """Write best.pt, and score it on the test set. Every process calls it at the very end."""
        backend, state, stash = self._backend, self._state, self._stash()
        if state.best is None:
            return
        if stash is None:
            state.best.test_score = state.test_score
            if self._is_leader:
                self._link_to_last()
        elif backend.unstash_weights(stash):
            state.best.test_score = backend.evaluate(backend.data.test) if backend.data.test else None
            if self._is_leader:
                backend.save_weights(self._folder, best=True)
        else:
            warn("There is no best.pt: the model has changed its layers since, or holds more than tensors.")
            state.best = None

    def clean_up(self, is_finished: bool) -> None:
        self._remove_all_but(None if is_finished else self._saved)

    def _stash(self) -> Path | None:
        best = self._state.best
        return self._folder.path / f"stash-{best.steps}.pt" if best and not best.is_last else None

    def _remove_all_but(self, *kept: Path | None) -> None:
        for file in self._folder.path.glob("stash-*.pt"):
            if file not in kept:
                file.unlink()

    def _link_to_last(self) -> None:
        files = (self._backend.weight_files(self._folder, best) for best in (False, True))
        for last, best in zip(*files, strict=True):
            link_or_copy(last, best)
