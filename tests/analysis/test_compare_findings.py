"""The findings of a comparison."""

import pytest

from runner.analysis.crossover import crossovers
from runner.analysis.findings import findings, key_findings
from runner.analysis.formats import records
from tests.support import spec_of
from tests.support.stored import compared, scored, store, trial

BATCHES = (16, 32, 64)


def over_batches(device, speeds, spread=(-1, 0, 1), **settings):
    return [
        trial(
            {"device": device, "batch": batch, **settings},
            speed and speed + off,
            status="ok" if speed else "oom",
        )
        for off in spread
        for batch, speed in zip(BATCHES, speeds, strict=True)
    ]


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        ((50, 150, 300), "mps beats the CPU from batch 32."),
        ((150, 50, 300), "mps beats the CPU from batch 64."),
        ((50, 100.5, 300), "mps beats the CPU from batch 64."),
        ((50, 150, None), "mps beats the CPU from batch 32."),
        ((150, 200, 300), "mps beats the CPU from batch 16, the smallest measured on both."),
        ((50, 150, 80), "mps beats the CPU only at batch 32, of 16 to 64."),
        ((50, 60, 70), "mps never beats the CPU at batch 16 to 64."),
        ((50, 60, 100.5), "mps never clearly beats the CPU at batch 16 to 64."),
        ((None, None, None), None),
    ],
)
def test_crossover(tmp_path, gpu, expected):
    trials = over_batches("mps", gpu) + over_batches("cpu", (100, 100, 100))
    assert crossovers(compared(store(tmp_path / "s", trials[::-1], ["device", "batch"]))) == [
        expected
    ] * bool(expected)


def test_crossover_is_per_value_of_a_third_key_and_owns_up_to_single_runs(tmp_path):
    trials = []
    for model, gpu in {"mlp": (1, 2, 3), "lenet": (4, 5, 6), "resnet18": (5, 20, 40)}.items():
        trials += over_batches("cpu", (10, 10, 10), [0], model=model)
        trials += over_batches("cuda:1", gpu, [0], model=model)
    assert crossovers(compared(store(tmp_path / "s", trials, ["model", "device", "batch"]))) == [
        "With model=mlp or model=lenet, cuda:1 never beats the CPU at batch 16 to 64 (from single runs).",
        "With model=resnet18, cuda:1 beats the CPU from batch 32 (from single runs).",
    ]


def test_crossover_between_sweeps(tmp_path):
    cpu = store(tmp_path / "a", over_batches("cpu", (100, 100, 100)), ["batch"])
    gpu = store(tmp_path / "b", over_batches("cuda", (50, 60, 700)), ["batch"])
    assert crossovers(compared(cpu, gpu)) == ["cuda (B) beats the CPU (A) from batch 64."]


@pytest.mark.parametrize(
    ("speeds", "expected"),
    [
        ((100, 200, 300), "batch=64 is the fastest: 300 samples/s, 3.00x the speed of batch=16."),
        ((300, 200, 100), "batch=16 is the fastest: 300 samples/s, 1.50x the speed of batch=32."),
        (
            (100, 299, 300),
            "batch=64 measured fastest (300 samples/s, 3.00x the speed of batch=16), "
            "but batch=32 is the same.",
        ),
        (
            (10, 19, 20),
            "batch=64 measured fastest (20.0 samples/s, 2.01x the speed of batch=16), "
            "but cannot be told from batch=32.",
        ),
    ],
)
def test_the_fastest_must_beat_every_other_row(tmp_path, speeds, expected):
    assert findings(compared(store(tmp_path / "s", over_batches("cpu", speeds), ["batch"]))) == [expected]


def test_memory_accuracy_and_failures(tmp_path):
    trials = [
        trial({"batch": 8}, None, metrics={"peak_memory_bytes": 10**6, "val_accuracy": 0.5}),
        trial({"batch": 16}, None, metrics={"val_accuracy": 0.75}, memory_is_lower_bound=True),
        trial({"batch": 32}, status="oom", metrics={"peak_memory_bytes": 1, "val_accuracy": 1}),
    ]
    assert findings(compared(store(tmp_path / "s", trials, ["batch"]))) == [
        "batch=16 measured the highest val accuracy: 75.0%, against 50.0% for batch=8 (from one seed each).",
        "batch=8 measured the least memory: 1.00 MB, against >=50.0 MB for batch=16 (from single runs).",
        "1 of 3 trials did not finish: 1 oom.",
    ]


def test_a_single_trial(tmp_path):
    assert findings(compared(store(tmp_path / "s", [trial()]))) == [
        "mlp trained at 1,000 samples/s, in 50.0 MB of memory, to val accuracy 90.0%."
    ]


def test_a_score_is_ranked_in_its_own_direction(tmp_path):
    trials = [
        scored({"loss": 1, "rmse": rmse}, {"lr": rmse}, None, learned=rmse < 9) for rmse in (3, 2, 4, 9)
    ]
    assert findings(compared(store(tmp_path / "s", trials, ["lr"]))) == [
        "lr=9 ended no better than guessing, so only the rest are ranked.",
        "lr=2 measured the lowest val rmse: 2.00, against 4.00 for lr=4 (from one seed each).",
    ]


def test_no_field_of_a_row_hides_a_setting(tmp_path):
    folder = store(tmp_path / "s", [trial({"processes": 1}), trial({"processes": 2})], ["processes"])
    rows = records(compared(folder))
    assert [row["processes"] for row in rows] == [1, 2]
    assert rows[0].keys() & spec_of().as_config().keys() == {"processes"}


def over_rates(path, metric, values, **settings):
    trials = [
        trial({"lr": lr, **settings}, None, metrics={"val_accuracy": None, metric: value})
        for lr, runs in enumerate(values, 1)
        for value in runs
    ]
    return compared(store(path / "s", trials, ["lr"]))


@pytest.mark.parametrize(
    ("metric", "values", "expected"),
    [
        (
            "peak_memory_bytes",
            [(27_800, 28_000), (49_900, 50_100)],
            "lr=1 needs the least memory: 27.9 kB, against 50.0 kB for lr=2.",
        ),
        (
            "peak_memory_bytes",
            [(27_800, 28_000), (28_100, 31_300), (49_900, 50_100)],
            "lr=1 measured the least memory (27.9 kB, against 50.0 kB for lr=3), "
            "but cannot be told from lr=2.",
        ),
        (
            "val_accuracy",
            [(0.8, 0.9), (0.7, 0.9)],
            "lr=1 measured the highest val accuracy (85.0%, against 80.0% for lr=2), "
            "but cannot be told from lr=2.",
        ),
        (
            "val_perplexity",
            [(4, 4), (5, 5)],
            "lr=1 measured the lowest val perplexity: 4.00, against 5.00 for lr=2 (from one seed each).",
        ),
    ],
)
def test_a_winner_is_named_no_more_firmly_than_the_runs_allow(tmp_path, metric, values, expected):
    assert findings(over_rates(tmp_path, metric, values)) == [expected]


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        (
            [(4,), (2,), (None,)],
            [
                "lr=2 measured the shortest time to 90% accuracy: 2.00 s, against 4.00 s for lr=1 "
                "(from single runs).",
                "lr=3 did not reach 90% accuracy.",
            ],
        ),
        (
            [(4, 4.1), (2, 2.1), (1, None)],
            [
                "lr=2 reaches 90% accuracy soonest: 2.05 s, against 4.05 s for lr=1.",
                "lr=3 did not reach 90% accuracy in every run.",
            ],
        ),
        ([(2,), (2,)], ["lr=1 and 1 more reached 90% accuracy in 2.00 s."]),
        ([(2,)], ["lr=1 reached 90% accuracy in 2.00 s."]),
        ([(None,), (None,)], ["lr=1 and 1 more did not reach 90% accuracy."]),
    ],
)
def test_time_to_target(tmp_path, seconds, expected):
    assert (
        key_findings(over_rates(tmp_path, "time_to_target_seconds", seconds, target_accuracy=0.9)) == expected
    )


def test_a_target_decides_in_place_of_speed(tmp_path):
    trials = [
        trial({"lr": n, "target_accuracy": 0.9}, 100 * n, metrics={"time_to_target_seconds": n})
        for n in (1, 2)
    ]
    (sentence,) = findings(compared(store(tmp_path / "s", trials, ["lr"])))
    assert sentence.startswith("lr=1 measured the shortest time")


def test_a_search_names_the_trial_that_won_and_not_the_first_of_its_row(tmp_path):
    trials = [trial({"seed": 0}, status="killed"), trial({"seed": 1}, 900), trial({"lr": 1}, 100)]
    folder = store(tmp_path / "s", trials, ["seed", "lr"], search={"objective": "speed"})
    assert findings(compared(folder))[0].startswith("Best of 3 for objective=speed: #1,")


def test_a_model_at_chance_wins_nothing_beside_one_that_learned(tmp_path):
    idle = trial({"lr": 0}, 900, metrics={"peak_memory_bytes": 1, "val_accuracy": 0.1}, learned=False)
    trials = [idle, *(trial({"lr": n}, 100 * n, learned=True) for n in (1, 2))]
    assert findings(compared(store(tmp_path / "s", trials, ["lr"], search={"objective": "speed"}))) == [
        "Best of 3 for objective=speed: #0, lr=0, with 900 samples/s, but it learned nothing.",
        "lr=0 ended at chance accuracy, so only the rest are ranked.",
        "lr=2 measured fastest: 200 samples/s, 2.00x the speed of lr=1. Add repeats=3 for a verdict.",
    ]


def test_where_none_learned_speed_is_still_compared(tmp_path):
    trials = [trial({"lr": n}, 100 * n, learned=False) for n in (1, 2)]
    speed, chance = findings(compared(store(tmp_path / "s", trials, ["lr"])))
    assert speed.startswith("lr=2 measured fastest")
    assert chance == "lr=1 and 1 more ended at chance accuracy."


def test_a_gpu_that_learns_nothing_does_not_beat_a_cpu_that_does(tmp_path):
    trials = over_batches("mps", (200, 200, 200)) + over_batches("cpu", (100, 100, 100))
    for result, _ in trials:
        result.learned = result.config["device"] == "cpu"
    assert crossovers(compared(store(tmp_path / "s", trials, ["device", "batch"]))) == []
