"""How a sweep is judged against published figures."""

import pytest

from runner.analysis.reproduction import is_same_hardware, reproduce
from runner.recipe import Published
from runner.result import Environment, flatten
from tests.stored import compared, config_of, store, trial

ACCURACY = {"metric": "val_accuracy", "unit": "percent", "value": 90.5, "tolerance": 0.5}
SPEED = {"metric": "samples_per_second", "by_hardware": {"M2 CPU": 900, "T4": 5000}, "tolerance_share": 0.2}


@pytest.fixture
def judge(tmp_path):
    def judged(references, *trials, **fields):
        published = Published(source="A paper", references=[{"because": "so", **r} for r in references])
        comparison = compared(store(tmp_path / "sweep", trials, **fields))
        return reproduce("mine", published, [flatten(config_of({}))], comparison)

    return judged


@pytest.mark.parametrize(
    ("accuracy", "verdict"), [(0.8999, "differs"), (0.9, "matches"), (0.91, "matches"), (0.9101, "differs")]
)
def test_accuracy_is_judged_on_any_hardware(judge, accuracy, verdict):
    ran = trial({"device": "cuda"}, metrics={"val_accuracy": accuracy}, machine={"chip": "Unheard of"})
    assert judge([ACCURACY], ran).verdict == verdict


@pytest.mark.parametrize(
    ("speed", "chip", "learned", "verdict"),
    [
        (1000, "Apple M2", True, "matches"),
        (1100, "Apple M2", True, "differs"),
        (1000, "Apple M2 Max", True, "not comparable"),
        (1000, "Apple M2", False, "differs"),
        (1000, "Apple M2", None, "matches"),  # synthetic data
    ],
)
def test_a_time_is_judged_only_on_the_same_hardware_and_if_the_model_learned(
    judge, speed, chip, learned, verdict
):
    assert judge([SPEED], trial({}, speed, machine={"chip": chip}, learned=learned)).verdict == verdict


@pytest.mark.parametrize("change", [{"epochs": 9}, {"seed": 5}, {"precision": "bf16"}, {"model": "lenet"}])
def test_a_change_of_protocol_is_named(judge, change):
    found = judge([ACCURACY], trial(change))
    ((key, value),) = change.items()
    assert (found.verdict, found.why) == ("not comparable", f"{key}={value} changes the protocol.")


def test_another_engine_keeps_the_accuracy_comparable_but_not_the_time(judge):
    found = judge([ACCURACY, SPEED], trial({"engine": "plain"}))
    assert [check.verdict for check in found.checks] == ["matches", "not comparable"]
    assert "engine=plain" in found.checks[1].why


def test_a_figure_without_a_tolerance_is_never_judged(judge):
    assert judge([ACCURACY | {"tolerance": None}], trial()).verdict == "not comparable"


@pytest.mark.parametrize("status", ["diverged", "oom", "interrupted"])
def test_a_trial_that_broke_off_never_matches(judge, status):
    assert judge([ACCURACY], trial(status=status)).verdict == "not comparable"


@pytest.mark.parametrize(
    ("published", "device", "chip", "same"),
    [
        ("M1 Pro GPU (16 cores)", "mps", "Apple M1 Pro", True),
        ("M1 Pro GPU", "cpu", "Apple M1 Pro", False),
        ("M1 GPU", "mps", "Apple M1 Pro", False),
        ("RTX 3090", "cuda", "NVIDIA GeForce RTX 3090", True),
        ("RTX 3090", "cuda", "NVIDIA GeForce RTX 3090 Ti", False),
        ("V100 (Colab)", "cuda", "Tesla V100-SXM2-16GB", True),
        ("Intel CPU", "cpu", "Intel(R) Xeon(R) Processor @ 2.60GHz", False),
    ],
)
def test_which_hardware_counts_as_the_same(published, device, chip, same):
    assert is_same_hardware(published, Environment(device=device, chip=chip)) == same
