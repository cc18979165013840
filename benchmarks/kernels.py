"""Compares runner's step with the bare step (the limit), kernel by kernel."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import product
from benchmarks.processes import in_fresh_process
from benchmarks.tables import WHOLE_STEP, print_table
from benchmarks.workloads import Workload

_SKIPPED_STEPS = 20
_MAX_STEPS = 200
_LISTED = 12
_NAME_WIDTH = 90


def report(work: Workload) -> None:
    ours, limit = profiles(work)

    def row(name: str, mine: float, theirs: float) -> dict[str, str]:
        cells = {"runner": f"{mine:,.1f}", "limit": f"{theirs:,.1f}", "difference": f"{mine - theirs:+,.1f}"}
        return {"kernel": name[:_NAME_WIDTH], **cells}

    whole = ours.pop(WHOLE_STEP), limit.pop(WHOLE_STEP)
    pairs = {name: (ours.get(name, 0), limit.get(name, 0)) for name in ours | limit}
    names = sorted(pairs, key=lambda name: -abs(pairs[name][0] - pairs[name][1]))
    rest = (sum(side.get(name, 0) for name in names[_LISTED:]) for side in (ours, limit))
    rows = [
        *(row(name, *pairs[name]) for name in names[:_LISTED]),
        row("the other kernels", *rest),
        row("between kernels", whole[0] - sum(ours.values()), whole[1] - sum(limit.values())),
        row(WHOLE_STEP, *whole),
    ]
    print_table(f"{work.name}: microseconds per step under the profiler, largest differences first", rows)


def profiles(work: Workload) -> tuple[dict[str, float], dict[str, float]]:
    """Microseconds per step for each kernel, in runner and in the bare step."""
    steps = min(work.steps, _MAX_STEPS)
    with tempfile.TemporaryDirectory() as folder:
        ours, limit = Path(folder, "runner.json"), Path(folder, "limit.json")
        hook = {"device": work.device, "file": f"'{ours}'", "skip": _SKIPPED_STEPS, "steps": steps}
        product.run(
            # Run as long as the timed benchmark does, because a shorter run logs its loss more often.
            *replace(work, steps=max(work.steps, _SKIPPED_STEPS + steps)).overrides(),
            "+hooks.kernels._target_=benchmarks.recorder.Recorder",
            *(f"+hooks.kernels.{key}={value}" for key, value in hook.items()),
        )
        in_fresh_process("record_limit", work, str(limit), _SKIPPED_STEPS, steps)
        return json.loads(ours.read_text()), json.loads(limit.read_text())
