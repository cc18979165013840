"""`launcher=local`: trials on this machine. With `parallel=N`, N threads each supervise one at a time."""

import os
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import replace
from queue import SimpleQueue

from runner.config.plan import PlannedTrial
from runner.sweep import preflight
from runner.sweep.children import Children, NoAnswerError
from runner.sweep.slot import Slots
from runner.sweep.trial_runner import TrialRunner

_MAX_GPUS = 64


class LocalLauncher:
    def __init__(self, parallel: int, trial_runner: TrialRunner) -> None:
        self._parallel, self._trial_runner = parallel, trial_runner

    def launch(self, trials: Sequence[PlannedTrial]) -> None:
        if self._parallel == 1:
            for trial in trials:
                self._trial_runner.run(trial.number, trial.spec)
        elif trials:
            self._launch_in_parallel(trials)

    def _launch_in_parallel(self, trials: Sequence[PlannedTrial]) -> None:
        first = self._trial_runner.children
        assert first
        pool = first.pool(min(len(trials), self._parallel))
        needs_gpus = any(trial.spec.device not in ("cpu", "mps") for trial in trials)
        slots = Slots(find_gpus(first) if needs_gpus else [])
        idle = SimpleQueue[Children]()
        for children in pool:
            idle.put(children)

        def run(trial: PlannedTrial) -> None:
            children = idle.get()
            try:
                with slots.take(trial.spec.device, trial.spec.processes, children.last_gpus) as children.slot:
                    if not children.interrupted.is_set():
                        replace(self._trial_runner, children=children).run(trial.number, trial.spec)
            finally:
                idle.put(children)

        with ThreadPoolExecutor(len(pool)) as threads:
            try:
                futures = [threads.submit(run, trial) for trial in trials]
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            except BaseException:
                for children in pool:  # Ctrl-C reaches only the main thread, so it is passed on.
                    children.interrupted.set()
                raise


def find_gpus(children: Children) -> list[str]:
    """The GPUs that trials may use, by the names that CUDA_VISIBLE_DEVICES takes."""
    try:
        missing = preflight.missing_devices([f"cuda:{index}" for index in range(_MAX_GPUS)], children)
    except NoAnswerError:
        return []  # Each trial will say what is wrong.
    usable = [index for index in range(_MAX_GPUS) if f"cuda:{index}" not in missing]
    if not (usable and (visible := os.environ.get("CUDA_VISIBLE_DEVICES"))):
        return [str(index) for index in usable]
    # CUDA shows a process only one of several MIG slices, but each slice can serve a trial of its own.
    names = [name.strip() for name in visible.split(",")]
    return [name for index, name in enumerate(names) if index in usable or name.startswith("MIG-")]
