"""`launcher=local`: trials on this machine, in turn or side by side. `parallel=N` takes N threads."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import replace
from queue import SimpleQueue

from runner.common.text import some_of
from runner.config.plan import PlannedTrial
from runner.sweep import preflight, streams
from runner.sweep.children import Children, NoAnswerError
from runner.sweep.slot import Slots
from runner.sweep.trial_runner import TrialRunner

_MAX_GPUS = 64


class LocalLauncher:
    def __init__(self, parallel: int, trial_runner: TrialRunner, warn: Callable[[str], None] = print) -> None:
        self._parallel, self._trial_runner, self._warn = parallel, trial_runner, warn
        # What `streams=auto` has come to. A search's first trial runs alone, and decides it.
        self._auto_streams: int | None = None
        self._has_warned = False

    def launch(self, trials: Sequence[PlannedTrial]) -> None:
        if self._parallel > 1 and trials:
            self._launch_in_parallel(trials)
            return
        while trials:
            group = streams.next_group(trials, self._width(trials[0]))
            trials = trials[len(group) :]
            if len(group) > 1 and (group := self._trial_runner.run_side_by_side(group)):
                numbers = some_of([f"#{trial.number}" for trial in group])
                self._warn(f"These did not finish side by side, and are each run again alone: {numbers}.")
            for trial in group:
                self._run_alone(trial)

    def _width(self, trial: PlannedTrial) -> int:
        folder, wanted = self._trial_runner.folder, trial.spec.streams
        if wanted == "auto":
            # A recipe's trials are compared with published times.
            return 1 if folder.protocol_file.exists() else self._auto_streams or 1
        if wanted > 1 and not streams.can_share(trial.spec) and not self._has_warned:
            self._has_warned = True
            self._warn(
                f"Trials such as #{trial.number} are trained alone in spite of streams={wanted}: "
                "they run your own code, or have a setting that needs a process or the clock to itself."
            )
        return wanted

    def _run_alone(self, trial: PlannedTrial) -> None:
        result = self._trial_runner.run(trial.number, trial.spec)
        if self._auto_streams is None and result.status == "ok":
            is_search = self._trial_runner.folder.read().search is not None
            self._auto_streams = streams.width_after(result) if is_search else 1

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
