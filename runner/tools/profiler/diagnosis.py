"""From measurements to one sentence and the overrides to try next. Nothing here measures."""

from runner.common.text import format_bytes, format_number
from runner.records.profile import Diagnosis, Evidence

# Shares of the device's memory. Swap is the whole machine's, so it counts only against a large trial.
_FULL, _LARGE, _ROOMY = 0.9, 0.5, 0.8
_SWAPPING_BYTES = 100e6
# Shares of a step.
_DATA_SHARE, _FIXED_SHARE = 1 / 3, 1 / 2
# With Python and autograd around it, an operator costs a few bare launches. Beyond this many, it computes.
_LAUNCHES_PER_OPERATOR = 12
_WORTH_A_PRECISION = 1.5
# The two steps are timed at different moments, so less than this could be a slow spell.
_SLOWER_WITH_HOOKS = 2


def diagnose(seen: Evidence) -> Diagnosis:
    return _memory(seen) or _hooks(seen) or _data(seen) or _launch(seen) or _compute(seen)


def _memory(seen: Evidence) -> Diagnosis | None:
    share = seen.peak_bytes / seen.budget_bytes
    swapped = seen.swap_growth_bytes >= _SWAPPING_BYTES and share >= _LARGE
    if share < _FULL and not swapped:
        return None
    facts = f"the trial takes {format_bytes(seen.peak_bytes)} of {format_bytes(seen.budget_bytes)}"
    if swapped:
        facts += f" and swap grew by {format_bytes(seen.swap_growth_bytes)}"
    advice = []
    if seen.can_drop_optimizer_state and seen.optimizer_state_bytes > seen.activation_bytes:
        advice = ["optimizer=sgd"]
    elif seen.batch >= 2 * seen.tiny_batch:
        advice = [f"batch={seen.batch // 2}", f"accumulation={seen.accumulation * 2}"]
    return Diagnosis(
        bound_by="memory", advice=advice, sentence=_sentence("memory", facts, advice, "a smaller model")
    )


def _hooks(seen: Evidence) -> Diagnosis | None:
    trained_ms = seen.trained_step_ms or 0
    if not seen.step_hooks or trained_ms < _SLOWER_WITH_HOOKS * seen.step_ms:
        return None
    facts = (
        f"a step took {_ms(trained_ms)} in training and {_ms(seen.step_ms)} "
        f"without the step hooks ({', '.join(seen.step_hooks)})"
    )
    sentence = _sentence("hooks", facts, [], "doing their work less often, or in epoch")
    return Diagnosis(bound_by="hooks", advice=[], sentence=sentence)


def _data(seen: Evidence) -> Diagnosis | None:
    # Loading that the device's work hides costs nothing; and a slow spell is not the loader's fault.
    waiting = max(0.0, min(seen.loading_ms, seen.step_ms - seen.preloaded_ms))
    transforming = seen.transform_share * min(seen.preloaded_ms, seen.step_ms)
    if waiting + transforming < _DATA_SHARE * seen.step_ms:
        return None
    if waiting < transforming:
        advice, otherwise = ["augment=none"] if seen.augmented else [], "a smaller dataset.size"
    elif seen.workers is None:  # Resident data makes the device wait only while an epoch is shuffled.
        advice, otherwise = [], "a dataset with more steps to an epoch"
    else:
        advice = _switch_on(seen, "resident_data", "batched_transforms") or _more_workers(
            seen.workers, seen.cores
        )
        otherwise = "a smaller dataset"
    share = (waiting + transforming) / seen.step_ms
    facts = f"loading and transforming batches takes {share:.0%} of a {_ms(seen.step_ms)} step"
    return Diagnosis(bound_by="data", advice=advice, sentence=_sentence("data", facts, advice, otherwise))


def _launch(seen: Evidence) -> Diagnosis | None:
    overhead_ms = seen.operator_calls * _LAUNCHES_PER_OPERATOR * seen.launch_ms
    # A replayed graph is one launch, however many operators it holds.
    if seen.replayed or not _mostly_fixed(seen) or seen.tiny_ms > overhead_ms:
        return None
    advice = _switch_on(seen, "cuda_graph", "fused_optimizer", "deferred_loss")
    if wants_batch := "cuda_graph" not in seen.untried:
        advice += _larger_batch(seen)
    advice = advice or _compile(seen)
    facts = f"a step calls {seen.operator_calls:,.0f} operators and {_tiny_against_full(seen)}"
    costs, cure = _price_of_memory(seen, wants_batch)
    sentence = _sentence("launch overhead", facts + costs, advice, cure or "a model of fewer, larger layers")
    return Diagnosis(bound_by="launch", advice=advice, sentence=sentence)


def _compute(seen: Evidence) -> Diagnosis:
    step = "a step, replayed as one graph," if seen.replayed else "a step"
    cause, facts, advice = "compute", f"{step} {_tiny_against_full(seen)}", []
    if wants_batch := _mostly_fixed(seen) and seen.batch >= 4 * seen.tiny_batch:
        cause = "compute that hardly grows with the batch"
        advice = _switch_on(seen, "fused_optimizer") + _larger_batch(seen)
    costs, cure = _price_of_memory(seen, wants_batch)
    facts += costs
    gains = seen.precision_gains
    precision = next((name for name in gains if gains[name] >= _WORTH_A_PRECISION), None)
    if precision and not advice:
        facts += f", and {precision} multiplies matrices {gains[precision]:.1f} times as fast here"
        advice = [f"precision={precision}"]
    advice = (
        advice or _switch_on(seen, "channels_last", "cudnn_benchmark", "fused_optimizer") or _compile(seen)
    )
    sentence = _sentence(cause, facts, advice, cure or "a smaller model or a faster device")
    return Diagnosis(bound_by="compute", advice=advice, sentence=sentence)


def _price_of_memory(seen: Evidence, wants_batch: bool) -> tuple[str, str | None]:
    """The speed that is given up to save memory: words to follow the facts, and what would win it back."""
    facts, cure = "", None
    ways = {"recomputing activations": seen.recomputes, "moving activations to disk and back": seen.spills}
    if work := " and ".join(way for way, is_used in ways.items() if is_used):
        # Not as advice: nothing measured says that they would fit.
        facts, cure = f", including {work}", "activations=keep if memory allows"
    if wants_batch and not _larger_batch(seen) and _larger_batch(seen, must_fit=False):
        bound = "memory_limit" if seen.budget_is_limit else "the device's memory"
        facts += f", and {bound} leaves no room for a larger batch"
        cure = "a higher memory_limit" if seen.budget_is_limit else None
    return facts, cure


def _mostly_fixed(seen: Evidence) -> bool:
    return seen.tiny_ms >= _FIXED_SHARE * seen.preloaded_ms


def _tiny_against_full(seen: Evidence) -> str:
    full = f"takes {_ms(seen.preloaded_ms)} at batch {seen.batch}"
    if seen.batch == seen.tiny_batch:
        return full
    return f"{full} against {_ms(seen.tiny_ms)} at batch {seen.tiny_batch}"


def _switch_on(seen: Evidence, *names: str) -> list[str]:
    return [f"speedups.{name}=true" for name in names if name in seen.untried]


def _compile(seen: Evidence) -> list[str]:
    return ["compile=true"] if "compile" in seen.untried else []


def _more_workers(workers: int, cores: int) -> list[str]:
    more = min(max(2, 2 * workers), cores - 1)
    return [f"workers={more}"] if more > workers else []


def _larger_batch(seen: Evidence, must_fit: bool = True) -> list[str]:
    """Passes are merged first, which leaves the samples per step as they are."""
    for factor in (8, 4, 2):
        if must_fit and seen.peak_bytes + (factor - 1) * seen.activation_bytes > _ROOMY * seen.budget_bytes:
            continue
        batch = seen.batch * factor
        if seen.accumulation % factor == 0 and batch <= seen.train_samples:
            return [f"batch={batch}", f"accumulation={seen.accumulation // factor}"]
        if seen.accumulation % 2 and factor <= 4 and batch * seen.accumulation <= seen.train_samples:
            return [f"batch={batch}"]
    return []


def _sentence(cause: str, facts: str, advice: list[str], otherwise: str) -> str:
    remedy = f"try {' '.join(advice)}" if advice else f"what is left to try is {otherwise}"
    if "compile=true" in advice:
        remedy += ", which first takes time to compile"
    return f"Bound by {cause}: {facts}; {remedy}."


def _ms(value: float) -> str:
    return f"{format_number(value)} ms"
