"""Which trials are trained side by side on one GPU. docs/sweeps.md gives the reasons."""

from collections.abc import Sequence
from itertools import takewhile

from runner.config.plan import PlannedTrial
from runner.records.result import Result
from runner.spec import Spec
from runner.spec.launch import MAX_STREAMS
from runner.spec.objective import objective_of
from runner.sweep.isolation import kind_of, needs_fresh_process

# A trial that uses more of the GPU's arithmetic than this leaves too little for others.
_SMALL_SHARE_OF_CEILING = 0.25
# Each stream also takes cuBLAS's workspaces and a graph's pool, and later trials may be larger.
_MEMORY_HEADROOM = 4


def can_share(spec: Spec) -> bool:
    # These end or are tuned by the clock, which the other trials would run down.
    is_clocked = spec.timeout or spec.stop_after or spec.compile
    # cuDNN has one generator for the dropout of all recurrent layers.
    is_recurrent = spec.model.target.startswith("runner.models.recurrent.")
    return spec.mode == "train" and not (needs_fresh_process(spec) or is_clocked or is_recurrent)


def width_after(alone: Result) -> int:
    """How many trials of a search `streams=auto` trains at once, judged by one that ran alone."""
    metrics, memory = alone.metrics, alone.environment.device_memory_bytes
    speedups = alone.applied.speedups
    # Without these, a step waits for the host, which the trials would have to share.
    is_queued = speedups.get("cuda_graph") and speedups.get("resident_data")
    is_small = (metrics.ceiling_share or 1) < _SMALL_SHARE_OF_CEILING
    is_for_quality = objective_of(alone.config["objective"]).score
    if not (is_for_quality and is_queued and is_small and memory and metrics.peak_memory_bytes):
        return 1
    return max(1, min(MAX_STREAMS, memory // (_MEMORY_HEADROOM * metrics.peak_memory_bytes)))


def next_group(trials: Sequence[PlannedTrial], width: int) -> Sequence[PlannedTrial]:
    """The first trial, and those after it that can join it."""
    kind = kind_of(trials[0].spec)
    group = list(takewhile(lambda each: can_share(each.spec) and kind_of(each.spec) == kind, trials[:width]))
    return group or trials[:1]
