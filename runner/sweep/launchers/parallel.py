"""`parallel=N`: several trials at once on this machine, each supervised by a thread."""

import os
from collections.abc import Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import replace
from queue import SimpleQueue

from runner.spec import Spec
from runner.sweep import preflight
from runner.sweep.children import Children, NoAnswerError
from runner.sweep.slot import Slots
from runner.sweep.task import TrialTask

_MAX_GPUS = 64


def side_by_side(task: TrialTask, specs: Mapping[int, Spec]) -> None:
    if not specs:
        return
    assert task.children
    lanes = task.children.lanes(min(len(specs), next(iter(specs.values())).parallel))
    needs_gpus = any(spec.device not in ("cpu", "mps") for spec in specs.values())
    seating = Slots(find_gpus(task.children) if needs_gpus else [])
    free = SimpleQueue[Children]()
    for lane in lanes:
        free.put(lane)

    def run(number: int, spec: Spec) -> None:
        lane = free.get()
        try:
            with seating.take(spec) as lane.slot:
                if not lane.interrupted.is_set():
                    replace(task, children=lane)(number, spec)
        finally:
            free.put(lane)

    with ThreadPoolExecutor(len(lanes)) as threads:
        try:
            trials = [threads.submit(run, number, spec) for number, spec in specs.items()]
            for ended in wait(trials, return_when=FIRST_EXCEPTION).done:
                ended.result()
        except BaseException:
            for lane in lanes:  # Ctrl-C reaches only this thread.
                lane.interrupted.set()
            raise


def find_gpus(children: Children) -> list[str]:
    """Those that this process may use, by the names that CUDA_VISIBLE_DEVICES takes."""
    try:
        missing = preflight.missing_devices([f"cuda:{index}" for index in range(_MAX_GPUS)], children)
    except NoAnswerError:
        return []  # Each trial will say what is wrong.
    count, visible = _MAX_GPUS - len(missing), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in visible.split(",")[:count]] if visible else list(map(str, range(count)))
