"""How much arithmetic a trial does in a second, and what share of the device's ceiling that is."""

from contextlib import suppress

from runner.backends.base import Backend
from runner.errors import RequestError
from runner.records.outputs import TrialFolder
from runner.records.result import Result
from runner.trial.twin import Twin


def measure(result: Result, backend: Backend, folder: TrialFolder, twin: Twin) -> None:
    metrics = result.metrics
    if metrics.samples_per_second is None:
        return
    if (flops := twin.flops_per_sample(backend.data) or backend.flops_per_sample()) is None:
        return
    metrics.flops_per_sample, metrics.flops_per_second = flops, flops * metrics.samples_per_second
    if ceiling := _earlier_trials_ceiling(result, folder) or backend.ceiling_flops_per_second():
        metrics.ceiling_flops_per_second = ceiling
        metrics.ceiling_share = flops * metrics.samples_per_second / ceiling


def _earlier_trials_ceiling(result: Result, folder: TrialFolder) -> float | None:
    """Trials of a sweep that ran alike share one ceiling, so that their shares of it can be compared."""
    with suppress(RequestError):
        earlier = TrialFolder(folder.path.with_name(str(folder.number - 1))).read_result()
        if earlier and _conditions(earlier) == _conditions(result):
            return earlier.metrics.ceiling_flops_per_second
    return None


def _conditions(result: Result) -> tuple[object, ...]:
    settings = (result.config.get(key) for key in ("precision", "processes"))
    return result.environment, result.applied.tf32, result.applied.threads, *settings
