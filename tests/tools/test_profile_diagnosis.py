import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.records.profile import Evidence
from runner.spec import Speedups
from runner.tools.profiler.diagnosis import diagnose

GB = 10**9
BUSY = {
    "step_ms": 100,
    "preloaded_ms": 100,
    "tiny_ms": 5,
    "loading_ms": 0,
    "transform_share": 0.01,
    "operator_calls": 250,
    "launch_ms": 0.005,
    "precision_gains": {},
    "peak_bytes": 2 * GB,
    "budget_bytes": 16 * GB,
    "swap_growth_bytes": 0,
    "activation_bytes": GB,
    "optimizer_state_bytes": GB // 10,
    "batch": 64,
    "tiny_batch": 2,
    "accumulation": 1,
    "train_samples": 50_000,
    "replayed": False,
    "augmented": False,
    "can_drop_optimizer_state": True,
    "workers": None,
    "cores": 8,
    "untried": [],
}
IDLE = {"step_ms": 6, "preloaded_ms": 6}
STARVED = {"step_ms": 300, "loading_ms": 200, "workers": 2}
HALVED = ["batch=32", "accumulation=2"]


@pytest.mark.parametrize(
    ("planted", "bound_by", "advice"),
    [
        ({}, "compute", []),
        ({"untried": ["compile"]}, "compute", ["compile=true"]),
        ({"precision_gains": {"bf16": 8, "fp16": 9}}, "compute", ["precision=bf16"]),
        ({"precision_gains": {"bf16": 0.2, "fp16": 1.1}}, "compute", []),
        (STARVED, "data", ["workers=4"]),
        (STARVED | {"workers": 7}, "data", []),
        (STARVED | {"untried": ["resident_data"]}, "data", ["speedups.resident_data=true"]),
        ({"transform_share": 0.6, "augmented": True}, "data", ["augment=none"]),
        (
            {"transform_share": 0.6, "augmented": True, "without_augmentation": ["mixup=null"]},
            "data",
            ["mixup=null"],
        ),
        # Loading that hides behind the GPU's work, and a slow spell with a quick loader.
        ({"loading_ms": 90, "workers": 0}, "compute", []),
        ({"step_ms": 300, "loading_ms": 1, "workers": 0}, "compute", []),
        (IDLE, "launch", ["batch=256"]),
        (IDLE | {"untried": ["compile", "cuda_graph"]}, "launch", ["speedups.cuda_graph=true"]),
        (IDLE | {"accumulation": 8}, "launch", ["batch=512", "accumulation=1"]),
        (IDLE | {"budget_bytes": 4 * GB}, "launch", ["batch=128"]),
        (IDLE | {"train_samples": 100, "untried": ["compile"]}, "launch", ["compile=true"]),
        (IDLE | {"replayed": True}, "compute", ["batch=256"]),
        # Large weights cost the same at any batch, but not in launches.
        ({"tiny_ms": 90}, "compute", ["batch=256"]),
        ({"peak_bytes": 15 * GB}, "memory", HALVED),
        ({"peak_bytes": 15 * GB, "optimizer_state_bytes": 7 * GB}, "memory", ["optimizer=sgd"]),
        (STARVED | {"peak_bytes": 10 * GB, "swap_growth_bytes": GB}, "memory", HALVED),
        ({"swap_growth_bytes": GB}, "compute", []),
    ],
)
def test_planted_cases(planted, bound_by, advice):
    diagnosis = diagnose(Evidence(**BUSY | planted))
    assert (diagnosis.bound_by, diagnosis.advice) == (bound_by, advice)


def test_the_sentence_gives_evidence_and_override():
    assert diagnose(Evidence(**BUSY | STARVED)).sentence == (
        "Bound by data: loading and transforming batches takes 67% of a 300 ms step; try workers=4."
    )


MILLISECONDS = st.floats(0.01, 1000)
MEASUREMENTS = st.fixed_dictionaries(
    dict.fromkeys(("step_ms", "preloaded_ms", "tiny_ms", "loading_ms", "launch_ms"), MILLISECONDS)
    | {
        "transform_share": st.floats(0, 0.5),
        "peak_bytes": st.integers(0, 16).map(lambda size: size * GB),
        "batch": st.integers(2, 512),
        "accumulation": st.integers(1, 8),
        "replayed": st.booleans(),
        "workers": st.none() | st.integers(0, 16),
        "untried": st.lists(st.sampled_from([*Speedups.model_fields, "compile"]), unique=True),
    }
)


@given(MEASUREMENTS)
def test_advice_is_always_a_change_and_is_in_the_sentence(measured):
    seen = Evidence(**BUSY | measured)
    diagnosis = diagnose(seen)
    assert diagnosis.sentence.startswith(f"Bound by {diagnosis.bound_by}")
    assert " ".join(diagnosis.advice) in diagnosis.sentence
    assert not (seen.replayed and diagnosis.bound_by == "launch")
    advised = dict(override.removeprefix("speedups.").split("=") for override in diagnosis.advice)
    for key, value in advised.items():
        assert key in seen.untried if value == "true" else value != str(getattr(seen, key))
    if "accumulation" in advised and seen.batch % 2 == 0:
        assert int(advised["batch"]) * int(advised["accumulation"]) == seen.batch * seen.accumulation


def sentence_for(**planted):
    return diagnose(Evidence(**BUSY | planted)).sentence


def test_the_compiler_is_advised_with_its_cost():
    assert sentence_for(untried=["compile"]).endswith("try compile=true, which first takes time to compile.")


@pytest.mark.parametrize("planted", [{}, IDLE | {"train_samples": 64}], ids=["compute", "launch"])
def test_activations_that_are_not_kept_are_named_as_a_cost(planted):
    assert "recomputing activations" in sentence_for(**planted, recomputes=True)
    assert "moving activations out and back" in sentence_for(**planted, spills=True)
    assert "activations=keep if memory allows" in sentence_for(**planted, spills=True)


@pytest.mark.parametrize("planted", [{"tiny_ms": 90}, IDLE], ids=["compute", "launch"])
def test_it_says_when_only_memory_rules_out_a_larger_batch(planted):
    tight = planted | {"budget_bytes": 3 * GB}
    assert sentence_for(**tight, budget_is_limit=True).endswith(
        "memory_limit leaves no room for a larger batch; what is left to try is a higher memory_limit."
    )
    assert "the device's memory leaves no room for a larger batch" in sentence_for(**tight)
    assert "no room" not in sentence_for(**tight, budget_is_limit=True, train_samples=64)


def test_step_hooks_are_named_only_where_the_trial_was_far_slower():
    assert sentence_for(step_hooks=["ema", "log"], trained_step_ms=400) == (
        "Bound by hooks: a step took 400 ms in training and 100 ms without the step hooks (ema, log); "
        "what is left to try is doing their work less often, or in epoch."
    )
    assert "hooks" not in sentence_for(step_hooks=["ema"], trained_step_ms=120)
    assert "hooks" not in sentence_for(trained_step_ms=400)
