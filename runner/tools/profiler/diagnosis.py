"""Turns the profiler's measurements into one sentence, and the overrides to try next."""

from runner.common.text import format_bytes, format_number
from runner.records.profile import Diagnosis, Evidence

# A trial that takes this share of the device's memory is bound by it.
_MEMORY_BOUND_SHARE = 0.9
# Swap is measured for the whole machine, so only a trial that takes this share is blamed for it.
_SWAP_BLAME_SHARE = 0.5
# A larger batch is advised only if it would stay below this share.
_MAX_ADVISED_SHARE = 0.8
_SWAPPING_BYTES = 100e6
# From these shares of a step's time on, loading or work that ignores the batch size is the bottleneck.
_DATA_SHARE, _FIXED_SHARE = 1 / 3, 1 / 2
# Python and autograd make an operator cost several bare kernel launches. Any more is real computation.
_LAUNCHES_PER_OPERATOR = 12
_MIN_PRECISION_GAIN = 1.5
# Training and profiling are timed at different moments, so a smaller ratio could be noise.
_MIN_HOOK_SLOWDOWN = 2


def diagnose(evidence: Evidence) -> Diagnosis:
    return _memory(evidence) or _hooks(evidence) or _data(evidence) or _launch(evidence) or _compute(evidence)


def _memory(evidence: Evidence) -> Diagnosis | None:
    share = evidence.peak_bytes / evidence.budget_bytes
    swapped = evidence.swap_growth_bytes >= _SWAPPING_BYTES and share >= _SWAP_BLAME_SHARE
    if share < _MEMORY_BOUND_SHARE and not swapped:
        return None
    facts = f"the trial takes {format_bytes(evidence.peak_bytes)} of {format_bytes(evidence.budget_bytes)}"
    if swapped:
        facts += f" and swap grew by {format_bytes(evidence.swap_growth_bytes)}"
    advice = []
    if evidence.can_drop_optimizer_state and evidence.optimizer_state_bytes > evidence.activation_bytes:
        advice = ["optimizer=sgd"]
    elif evidence.batch >= 2 * evidence.tiny_batch:
        advice = [f"batch={evidence.batch // 2}", f"accumulation={evidence.accumulation * 2}"]
    return Diagnosis(
        bound_by="memory", advice=advice, sentence=_sentence("memory", facts, advice, "a smaller model")
    )


def _hooks(evidence: Evidence) -> Diagnosis | None:
    trained_ms = evidence.trained_step_ms or 0
    if not evidence.step_hooks or trained_ms < _MIN_HOOK_SLOWDOWN * evidence.step_ms:
        return None
    facts = (
        f"a step took {_ms(trained_ms)} in training and {_ms(evidence.step_ms)} "
        f"without the step hooks ({', '.join(evidence.step_hooks)})"
    )
    sentence = _sentence("hooks", facts, [], "doing their work less often, or in epoch")
    return Diagnosis(bound_by="hooks", advice=[], sentence=sentence)


def _data(evidence: Evidence) -> Diagnosis | None:
    # Loading costs nothing while it overlaps the device's work, and cannot cost more than it took.
    waiting = max(0.0, min(evidence.loading_ms, evidence.step_ms - evidence.preloaded_ms))
    transforming = evidence.transform_share * min(evidence.preloaded_ms, evidence.step_ms)
    if waiting + transforming < _DATA_SHARE * evidence.step_ms:
        return None
    if waiting < transforming:
        advice, otherwise = (
            evidence.without_augmentation if evidence.augmented else [],
            "a smaller dataset.size",
        )
    elif evidence.workers is None:  # Resident data makes the device wait only while an epoch is shuffled.
        advice, otherwise = [], "a dataset with more steps to an epoch"
    else:
        advice = _switch_on(evidence, "resident_data", "batched_transforms") or _more_workers(
            evidence.workers, evidence.cores
        )
        otherwise = "a smaller dataset"
    share = (waiting + transforming) / evidence.step_ms
    facts = f"loading and transforming batches takes {share:.0%} of a {_ms(evidence.step_ms)} step"
    return Diagnosis(bound_by="data", advice=advice, sentence=_sentence("data", facts, advice, otherwise))


def _launch(evidence: Evidence) -> Diagnosis | None:
    overhead_ms = evidence.operator_calls * _LAUNCHES_PER_OPERATOR * evidence.launch_ms
    # A replayed graph is one launch, however many operators it holds.
    if evidence.replayed or not _mostly_fixed(evidence) or evidence.tiny_ms > overhead_ms:
        return None
    advice = _switch_on(evidence, "cuda_graph", "fused_optimizer", "deferred_loss")
    if wants_batch := "cuda_graph" not in evidence.untried:
        advice += _larger_batch(evidence)
    advice = advice or _compile(evidence)
    facts = f"a step calls {evidence.operator_calls:,.0f} operators and {_tiny_against_full(evidence)}"
    costs, remedy = _price_of_memory(evidence, wants_batch)
    sentence = _sentence(
        "launch overhead", facts + costs, advice, remedy or "a model of fewer, larger layers"
    )
    return Diagnosis(bound_by="launch", advice=advice, sentence=sentence)


def _compute(evidence: Evidence) -> Diagnosis:
    step = "a step, replayed as one graph," if evidence.replayed else "a step"
    cause, facts, advice = "compute", f"{step} {_tiny_against_full(evidence)}", []
    if wants_batch := _mostly_fixed(evidence) and evidence.batch >= 4 * evidence.tiny_batch:
        cause = "compute that hardly grows with the batch"
        advice = _switch_on(evidence, "fused_optimizer") + _larger_batch(evidence)
    costs, remedy = _price_of_memory(evidence, wants_batch)
    facts += costs
    gains = evidence.precision_gains
    precision = next((name for name in gains if gains[name] >= _MIN_PRECISION_GAIN), None)
    if precision and not advice:
        facts += f", and {precision} multiplies matrices {gains[precision]:.1f} times as fast here"
        advice = [f"precision={precision}"]
    advice = (
        advice
        or _switch_on(evidence, "split_by_length", "channels_last", "cudnn_benchmark", "fused_optimizer")
        or _compile(evidence)
    )
    sentence = _sentence(cause, facts, advice, remedy or "a smaller model or a faster device")
    return Diagnosis(bound_by="compute", advice=advice, sentence=sentence)


def _price_of_memory(evidence: Evidence, wants_batch: bool) -> tuple[str, str | None]:
    """Describe the speed that is given up to save memory. Returns a clause for the facts, and a remedy."""
    facts, remedy = "", None
    ways = {
        "recomputing activations": evidence.recomputes,
        "moving activations out and back": evidence.spills,
    }
    if work := " and ".join(way for way, is_used in ways.items() if is_used):
        # This is not given as an override, because no measurement shows that the activations would fit.
        facts, remedy = f", including {work}", "activations=keep if memory allows"
    if wants_batch and not _larger_batch(evidence) and _larger_batch(evidence, must_fit=False):
        bound = "memory_limit" if evidence.budget_is_limit else "the device's memory"
        facts += f", and {bound} leaves no room for a larger batch"
        remedy = "a higher memory_limit" if evidence.budget_is_limit else None
    return facts, remedy


def _mostly_fixed(evidence: Evidence) -> bool:
    return evidence.tiny_ms >= _FIXED_SHARE * evidence.preloaded_ms


def _tiny_against_full(evidence: Evidence) -> str:
    full = f"takes {_ms(evidence.preloaded_ms)} at batch {evidence.batch}"
    if evidence.batch == evidence.tiny_batch:
        return full
    return f"{full} against {_ms(evidence.tiny_ms)} at batch {evidence.tiny_batch}"


def _switch_on(evidence: Evidence, *names: str) -> list[str]:
    return [f"speedups.{name}=true" for name in names if name in evidence.untried]


def _compile(evidence: Evidence) -> list[str]:
    return ["compile=true"] if "compile" in evidence.untried else []


def _more_workers(workers: int, cores: int) -> list[str]:
    more = min(max(2, 2 * workers), cores - 1)
    return [f"workers={more}"] if more > workers else []


def _larger_batch(evidence: Evidence, must_fit: bool = True) -> list[str]:
    """Merging micro-batches is preferred, because it keeps the number of samples per step."""
    for factor in (8, 4, 2):
        if (
            must_fit
            and evidence.peak_bytes + (factor - 1) * evidence.activation_bytes
            > _MAX_ADVISED_SHARE * evidence.budget_bytes
        ):
            continue
        batch = evidence.batch * factor
        if evidence.accumulation % factor == 0 and batch <= evidence.train_samples:
            return [f"batch={batch}", f"accumulation={evidence.accumulation // factor}"]
        if (
            evidence.accumulation % 2
            and factor <= 4
            and batch * evidence.accumulation <= evidence.train_samples
        ):
            return [f"batch={batch}"]
    return []


def _sentence(cause: str, facts: str, advice: list[str], otherwise: str) -> str:
    remedy = f"try {' '.join(advice)}" if advice else f"what is left to try is {otherwise}"
    if "compile=true" in advice:
        remedy += ", which first takes time to compile"
    return f"Bound by {cause}: {facts}; {remedy}."


def _ms(value: float) -> str:
    return f"{format_number(value)} ms"
