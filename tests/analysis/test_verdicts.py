"""How a sweep is judged against published figures."""

import pytest

from runner.analysis.reproduction import is_same_hardware, reproduce
from runner.analysis.reproduction_tables import describe
from runner.records.recipe import Published
from runner.records.result import Environment, flatten
from tests.support.stored import compared, config_of, store, trial

ACCURACY = {"metric": "val_accuracy", "unit": "percent", "value": 90.5, "tolerance": 0.5}
SPEED = {"metric": "samples_per_second", "by_hardware": {"M2 CPU": 900, "T4": 5000}, "tolerance_share": 0.2}
TO_TARGET = {"metric": "steps_to_target", "value": 23, "tolerance": 2}


@pytest.fixture
def judge(tmp_path):
    def judged(references, *trials, prescribed=({},), **fields):
        """`prescribed` holds the settings of each trial that the recipe asks for."""
        published = Published(source="A paper", references=[{"because": "so", **r} for r in references])
        comparison = compared(store(tmp_path / "sweep", trials, **fields))
        return reproduce("mine", published, [flatten(config_of(each)) for each in prescribed], comparison)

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


def test_a_time_from_a_busy_machine_is_not_judged(judge):
    speed, accuracy = judge([SPEED, ACCURACY], trial({}, 100, busy=True)).checks
    assert (speed.verdict, speed.why, accuracy.verdict) == (
        "not comparable",
        "the machine was busy",
        "matches",
    )


@pytest.mark.parametrize("change", [{"epochs": 9}, {"seed": 5}, {"precision": "bf16"}, {"model": "lenet"}])
def test_a_change_of_protocol_is_named(judge, change):
    found = judge([ACCURACY], trial(change))
    ((key, value),) = change.items()
    assert (found.verdict, found.why) == ("not comparable", f"{key}={value} changes the protocol.")


@pytest.mark.parametrize(("task", "changes"), [("auto", []), ("regression", ["task=regression"])])
def test_a_protocol_from_before_there_were_tasks_has_task_auto(tmp_path, task, changes):
    published = Published(source="A paper", references=[{"because": "so", **ACCURACY}])
    protocol = flatten({key: value for key, value in config_of({}).items() if key != "task"})
    comparison = compared(store(tmp_path / "sweep", [trial({"task": task})]))
    assert reproduce("mine", published, [protocol], comparison).changes == changes


@pytest.mark.parametrize(
    "change",
    [
        {"engine": "plain"},
        {"activations": "disk"},
        {"offload.release_memory": True},
        {"memory_limit": "8GB"},
        {"threads": 1},
        {"eval_every": 5},
    ],
    ids=str,
)
def test_another_way_to_the_same_result_keeps_the_accuracy_comparable_but_not_the_time(judge, change):
    found = judge([ACCURACY, SPEED], trial(change))
    assert [check.verdict for check in found.checks] == ["matches", "not comparable"]
    assert found.verdict == "matches"
    assert f"{next(iter(change))}=" in found.checks[1].why


@pytest.mark.parametrize(
    ("prescribed", "reference", "change", "verdict"),
    [
        ({}, ACCURACY, {"target_accuracy": 0.5}, "matches"),
        ({"stop_at_target": True}, ACCURACY, {"target_accuracy": 0.5}, "not comparable"),
        ({}, TO_TARGET, {"target_accuracy": 0.5}, "not comparable"),
        ({"stop_at_target": True}, ACCURACY, {"eval_every": 5}, "not comparable"),
        ({"scheduler": "plateau"}, ACCURACY, {"eval_every": 5}, "not comparable"),
        ({}, TO_TARGET, {"eval_every": 5}, "not comparable"),
        ({}, ACCURACY | {"metric": "best_val_accuracy"}, {"eval_every": 5}, "not comparable"),
        ({"steps": 50}, ACCURACY, {"epochs": 9}, "matches"),
        ({}, ACCURACY, {"tf32": True}, "matches"),
        ({"device": "cuda"}, ACCURACY, {"tf32": True}, "not comparable"),
    ],
)
def test_some_settings_change_the_protocol_only_where_they_act(judge, prescribed, reference, change, verdict):
    prescribed = {"target_accuracy": 0.97, **prescribed}
    ran = trial(prescribed | change, metrics={"steps_to_target": 23, "best_val_accuracy": 0.9})
    assert judge([reference], ran, prescribed=[prescribed]).verdict == verdict


@pytest.mark.parametrize("metric", ["steps_to_target", "time_to_target_seconds"])
@pytest.mark.parametrize("reached", [[None], [23, None]])
def test_a_target_that_was_never_reached_differs(judge, metric, reached):
    prescribed = {"target_accuracy": 0.999}
    trials = [trial(prescribed, metrics={metric: value}) for value in reached]
    found = judge([ACCURACY, TO_TARGET | {"metric": metric}], *trials, prescribed=[prescribed])
    assert (found.verdict, found.checks[1].why) == ("differs", "the target was never reached")


@pytest.mark.parametrize(
    ("missing", "verdict"),
    [
        (ACCURACY | {"metric": "test_accuracy"}, "not comparable"),
        (ACCURACY | {"metric": "test_accuracy", "tolerance": None}, "matches"),
        (SPEED | {"metric": "joules_per_sample"}, "not comparable"),
        (SPEED | {"metric": "joules_per_sample", "by_hardware": {"T4": 1}}, "matches"),
    ],
)
def test_a_figure_that_was_due_but_not_measured_prevents_a_match(judge, missing, verdict):
    found = judge([ACCURACY, missing], trial())
    assert found.verdict == verdict
    assert (missing["metric"] in found.why) == (verdict != "matches")


@pytest.mark.parametrize(
    ("prescribed", "ran", "said"),
    [
        ([{"batch": 32}, {"batch": 64}], [{"batch": 32}], "Only 1 of the recipe's 2 settings ran."),
        ([{"device": "cpu"}, {"device": "gpu"}], [{}], "Only 1 of the recipe's 2 settings ran."),
        ([{"device": "cpu"}, {"device": "gpu"}], [{}, {"device": "cuda"}], ""),
        ([{"batch": 32}, {"batch": 64}] * 2, [{"batch": 32}, {"batch": 64}], ""),
        ([{}, {"framework": "keras"}], [{}], ""),
    ],
)
def test_a_part_of_a_recipe_is_called_so(judge, prescribed, ran, said):
    found = judge([ACCURACY], *map(trial, ran), prescribed=prescribed)
    assert (found.verdict, found.why.partition("judged.")[2].strip()) == ("matches", said)


def test_a_figure_without_a_tolerance_is_never_judged(judge):
    assert judge([ACCURACY | {"tolerance": None}], trial()).verdict == "not comparable"


@pytest.mark.parametrize("status", ["diverged", "oom", "interrupted"])
def test_a_trial_that_broke_off_never_matches(judge, status):
    prescribed = [{"batch": 32}, {"batch": 64}]
    found = judge(
        [ACCURACY], trial(prescribed[0]), trial(prescribed[1], status=status), prescribed=prescribed
    )
    assert [check.verdict for check in found.checks] == ["matches", "not comparable"]
    assert (found.verdict, found.why) == ("not comparable", "Not every trial finished.")


@pytest.mark.parametrize("status", ["running", "interrupted"])
def test_an_unfinished_sweep_never_matches(judge, status):
    found = judge([ACCURACY], trial(), status=status)
    assert (found.checks[0].verdict, found.verdict) == ("matches", "not comparable")


def test_a_device_that_the_machine_lacks_does_not_prevent_a_match(judge):
    prescribed = [{"device": "cpu"}, {"device": "gpu"}]
    assert (
        judge(
            [ACCURACY],
            trial(prescribed[0]),
            trial(prescribed[1], status="unsupported"),
            prescribed=prescribed,
        ).verdict
        == "matches"
    )


def test_a_figure_with_a_remark_is_only_shown(judge):
    found = judge(
        [ACCURACY, SPEED | {"by_hardware": {"M2 GPU (learned nothing)": 5}}], trial({"device": "mps"})
    )
    assert (found.verdict, found.checks[1].verdict) == ("matches", "not comparable")
    assert "M2 GPU (learned nothing)" in found.checks[1].why


def test_a_range_around_zero_has_no_ratio(judge):
    found = judge([{"metric": "val_accuracy", "value": [-1, 1], "hardware": "T4"}], trial())
    assert describe(found.checks[0]).table[1] == ["T4", "-1 to 1", "-"]


@pytest.mark.parametrize(
    ("published", "device", "chip", "same"),
    [
        ("M1 Pro GPU", "mps", "Apple M1 Pro", True),
        ("M3 Max GPU (30 cores)", "mps", "Apple M3 Max", False),
        ("M1 GPU (learned nothing)", "mps", "Apple M1", False),
        ("Apple M1 (mps)", "mps", "Apple M1", True),
        ("Apple M1 (mps)", "cpu", "Apple M1", False),
        ("Apple M1 (cpu)", "cpu", "Apple M1", True),
        ("Apple M1 (cpu)", "mps", "Apple M1", False),
        ("M1", "cpu", "Apple M1", False),
        ("AMD EPYC", "cpu", "AMD EPYC", True),
        ("AMD EPYC (cpu)", "cpu", "AMD EPYC", True),
        ("AMD EPYC CPU", "cpu", "AMD EPYC", True),
        ("Intel(R) Xeon(R) CPU @ 2.20GHz (cpu)", "cpu", "Intel(R) Xeon(R) CPU @ 2.20GHz", True),
        ("Intel Core i7-8700", "cpu", "Intel(R) Core(TM) i7-8700", True),
        ("NVIDIA H200 (cuda)", "cuda", "NVIDIA H200", True),
        ("M1 Pro GPU", "cpu", "Apple M1 Pro", False),
        ("M1 GPU", "mps", "Apple M1 Pro", False),
        ("RTX 3090", "cuda", "NVIDIA GeForce RTX 3090", True),
        ("RTX 3090", "cuda", "NVIDIA GeForce RTX 3090 Ti", False),
        ("V100", "cuda", "Tesla V100-SXM2-16GB", True),
        ("Intel CPU", "cpu", "Intel(R) Xeon(R) Processor @ 2.60GHz", False),
    ],
)
def test_which_hardware_counts_as_the_same(published, device, chip, same):
    assert is_same_hardware(published, Environment(device=device, chip=chip)) == same


@pytest.mark.parametrize("cores", [30, 40, None])
def test_a_macs_gpu_is_the_same_only_with_the_same_cores(cores):
    mac = Environment(device="mps", chip="Apple M3 Max", gpu_cores=cores)
    assert is_same_hardware("M3 Max GPU (30 cores)", mac) == (cores == 30)
