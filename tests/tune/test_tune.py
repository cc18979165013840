"""`python -m runner tune`: its request, what it shows and stores, and `stop_after`, which ends its probes."""

import json
import re
import shlex
import signal

import pytest
from rich.console import Console

from runner.analysis import formats
from runner.analysis.report.page import render
from runner.analysis.tune_findings import conclusions
from runner.cli.table import print_comparison
from runner.common import machine
from runner.config.tune_request import TuneRequest
from runner.errors import RequestError
from runner.records.checkup import Survey
from runner.records.files import write_record
from runner.records.result import Environment
from runner.records.tuning import Setting, Tuning
from runner.tune.execute import _memory, _supported
from tests.support import ROOT, command, mlflow_runs, planted, spec_of, start, stored_results, sweep_folder
from tests.support.stored import HOSTILE, compared, store, trial

DEEP = ("model=lenet", "model._target_=tests.support.stacks.deep", "dataset=synthetic", "dataset.limit=256")


def request(*overrides, config_dir=None):
    return TuneRequest(["model=mlp", *overrides], None, config_dir)


def test_what_the_user_sets_stays_fixed_even_at_its_default():
    assert request().space.free_keys == ["batch", "accumulation", "precision", "activations"]
    space = request("batch=64", "++precision=fp32", "activations=disk,KEEP").space
    assert (space.batches, space.precisions, space.activations) == ([64], ["fp32"], ["keep", "disk"])
    assert space.free_keys == ["accumulation", "activations"]


@pytest.mark.parametrize("kind", ["cpu", "mps", "cuda"])
def test_host_is_a_choice_only_on_cuda(kind):
    survey = Survey(environment=Environment(device=kind), precisions=["fp32"])
    assert ("host" in _supported(request().space, survey).activations) == (kind == "cuda")
    if kind != "cuda":
        with pytest.raises(RequestError, match=f"would free nothing with device={kind}"):
            _supported(request("activations=host").space, survey)


def test_what_a_file_sets_stays_fixed(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "half.yaml").write_text("# @package _global_\nprecision: bf16\n")
    asked = request("+mine=half", config_dir=str(tmp_path))
    assert asked.space.precisions == ["bf16"]
    assert f"--config-dir {tmp_path} " in asked.command(Setting(8, 1, "bf16", "keep"))


@pytest.mark.parametrize(
    ("file", "text", "overrides"),
    [
        ("conf/config.yaml", "batch: 64", []),
        ("conf/mine/usual.yaml", "# @package _global_\nbatch: 64", ["+mine=usual"]),
        ("recipes/mine.yaml", "batch: 64", ["recipe=mine"]),
        ("recipes/mine.yaml", "hydra: {sweeper: {params: {batch: 64}}}", ["recipe=mine"]),
        ("conf/config.yaml", "vars: {precision: fp32}", ["recipe=pytorch_mnist"]),
    ],
)
def test_what_a_file_sets_stays_fixed_even_at_its_default(tmp_path, monkeypatch, file, text, overrides):
    monkeypatch.chdir(tmp_path)
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(text)
    space = TuneRequest(overrides, None, None).space
    assert (space.batches, space.free_keys) == ([64], ["accumulation", "precision", "activations"])


@pytest.mark.parametrize(
    ("overrides", "batches"),
    [
        ((), [1, 2, 3, 4, 6, 12]),
        (("batch=4",), [4]),
        (("accumulation=4",), [3]),
        (("batch=2,5,6", "accumulation=1,2"), [6]),
    ],
)
def test_effective_batch_leaves_its_divisors(overrides, batches):
    assert request("effective_batch=12", *overrides).space.batches == batches


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("effective_batch=12 batch=5", "With batch=5, batch times accumulation cannot be effective_batch=12"),
        ("effective_batch=12 batch=4 accumulation=2", "With batch=4 and accumulation=2, "),
        ("effective_batch=0", "effective_batch should be greater than or equal to 1"),
        ("effective_batch=8,16", "effective_batch should be a valid integer"),
        ("effective_batch=1000000000", "at most 16,777,216"),
        ("time_budget=soon", "time_budget should be a valid number"),
        ("time_budget=inf", "time_budget should be a finite number"),
        ("budget=60", "tune also takes effective_batch and time_budget"),
        ("lr=0.1,0.2", "Give one value for lr"),
        ("memory_limit=2", "should be a size with a unit"),
    ],
)
def test_a_wrong_request_names_the_fix(overrides, message):
    with pytest.raises(RequestError, match=message):
        request(*overrides.split())


def test_the_command_trains_with_what_was_probed():
    typed = (
        "batch=8,",
        "16",
        "lr=${batch}",
        "time_budget=9",
        "tracking.experiment=it's mine",
        "hydra.run.dir=x",
    )
    asked, setting = request(*typed, "speedups.channels_last=true"), Setting(16, 2, "bf16", "both")
    assert (asked.spec_of(setting).lr, asked.spec_of(setting).speedups.channels_last) == (16, True)
    assert shlex.split(asked.command(setting)) == [
        *("python", "-m", "runner", "model=mlp", "lr=${batch}", "tracking.experiment=it's mine"),
        *("speedups.channels_last=true", "batch=16", "accumulation=2", "precision=bf16", "activations=both"),
    ]


@pytest.mark.parametrize(
    ("device", "limit", "free", "total", "expected", "warns"),
    [
        ("cpu", "null", 10e9, 32e9, 8e9, False),
        ("cpu", "2GB", 10e9, 32e9, 2e9, False),
        ("mps", "null", 30e9, 32e9, 20e9, False),
        ("cuda", "null", None, None, 20e9, False),
        ("mps", "null", None, 32e9, 12.8e9, True),
        ("cpu", "2GB", None, None, 2e9, True),
    ],
)
def test_the_memory_to_search_within(monkeypatch, device, limit, free, total, expected, warns):
    monkeypatch.setattr(machine, "available_memory", lambda: free)
    monkeypatch.setattr(machine, "total_memory", lambda: total)
    survey, warnings = Survey(environment=Environment(device=device, device_memory_bytes=20 * 10**9)), []
    assert _memory(spec_of(f"memory_limit={limit}"), survey, warnings.append) == expected
    assert bool(warnings) == warns


def test_stop_after_ends_by_the_clock_with_a_score(train):
    metrics = train("steps=1000000", "eval_every=1000000", "stop_after=0.05").metrics
    assert metrics.timed_seconds >= 0.05
    assert metrics.steps < 1_000_000
    assert metrics.val_loss is not None
    assert train("steps=6", "stop_after=1000").metrics.steps == 6


@pytest.mark.parametrize(
    ("length", "advice"),
    [
        ("steps=1000000 stop_after=0.000001", "Raise stop_after or, for tune, time_budget."),
        ("steps=5 stop_after=1000", "Raise epochs or steps."),
    ],
)
def test_a_run_too_short_to_time_names_what_ended_it(train, length, advice):
    warnings = train("eval_every=1", *length.split()).result.warnings
    assert any(warning.startswith("Too short") and warning.endswith(advice) for warning in warnings)


@pytest.mark.parametrize(
    ("longer", "ratio", "why"),
    [
        (
            {"speed": 235},
            "That is 1.20x the speed of the first that fitted (#2).",
            "(#2) counts in its place",
        ),
        ({"speed": None, "status": "oom"}, None, "its longer run (#2) ended as oom"),
        (None, None, "#0 measured faster, but had no longer run"),
    ],
)
def test_a_probe_that_was_faster_than_the_winner_is_explained(tmp_path, longer, ratio, why):
    again = trial({"batch": 64}, **longer) if longer else trial({"batch": 8}, 10)
    trials = [trial({"batch": 64}, 300), trial({"batch": 32}, 280), again, trial({"batch": 32}, 282)]
    tuning = Tuning(time_budget=60, memory_bytes=10**8, confirmations=[2, 3] if longer else [3], winner=3)
    folder = store(tmp_path / "sweep", trials, ["batch"])
    write_record(folder.tuning_file, tuning)
    said = conclusions(compared(folder), tuning)
    assert next((sentence for sentence in said if sentence.startswith("That is")), None) == ratio
    assert any(sentence.startswith("#0 measured faster") and why in sentence for sentence in said)


@pytest.fixture
def tuned(tmp_path):
    def probe(batch, speed, megabytes, **rest):
        return trial({"batch": batch}, speed, metrics={"peak_memory_bytes": megabytes * 10**6}, **rest)

    trials = [probe(8, 100, 20, warnings=["Too short to time well."]), probe(32, 300, 50), probe(64, 250, 90)]
    trials += [
        probe(128, None, 0, status="oom", reason="Try batch=64."),
        probe(32, 290, 50, warnings=["Hot."]),
    ]
    folder = store(tmp_path / "sweep", trials, ["batch"])
    found = {"confirmations": [4], "front": [0, 4], "winner": 4, "largest": 2, "too_large": 3}
    write_record(
        folder.tuning_file,
        Tuning(time_budget=60, memory_bytes=10**8, command=f"python -m runner {HOSTILE} {'x' * 90}", **found),
    )
    return folder


def test_the_table_marks_the_front_and_ends_with_the_command(tuned):
    console = Console(width=80, markup=False, record=True)
    print_comparison(console, compared(tuned))
    text = console.export_text()
    rows = [line.split() for line in text.splitlines() if re.match(r"\d  ", line)]
    assert [row[-1] for row in rows] == ["front", "MB", "MB", "-", "best"]
    assert text.splitlines()[-1] == compared(tuned).tuning.command
    said = " ".join(text.split())
    assert "batch=32 accumulation=1 precision=fp32 activations=keep, at 290 samples/s in 50.0 MB" in said
    assert "Largest batch that fits: 64, with precision=fp32 activations=keep (#2); 128 does not (#3)" in said
    assert "fit in 90.0 MB, which leaves 10% of 100 MB free" in said
    assert ["Hot." in said, "Too short" in said, "Try batch" in said] == [True, False, False]


def test_the_report_and_the_formats_hold_the_front(tuned):
    page = render(compared(tuned))
    assert "Samples per second against memory" in page
    assert "Try batch" not in page
    assert re.findall(r'"text":\["#(\d)"\]', page) == ["0", "4"]
    assert '<pre id="recommended">python -m runner &lt;img' in page
    assert [row["tune"] for row in formats.records(compared(tuned))] == ["front", None, None, None, "best"]


def test_a_damaged_record_leaves_the_trials_readable(tuned):
    tuned.tuning_file.write_text("{")
    comparison = compared(tuned)
    assert len(comparison.trials) == 5
    assert "tuning.json is cut off" in comparison.sweeps[0].unreadable[0]


def tuning_of(folder):
    return json.loads((sweep_folder(folder) / "tuning.json").read_text())


@pytest.mark.slow
def test_the_real_command_finds_what_fits_and_its_command_trains(tmp_path, device):
    settings = (*DEEP, f"device={device}", "precision=fp32", "memory_limit=200MB")
    choices = ("effective_batch=64", "batch=32,64", "activations=keep,recompute")
    done = command(tmp_path, "tune", *settings, *choices, "steps=1", "time_budget=90")
    assert done.returncode == 0, done.stdout + done.stderr
    results, tuning = stored_results(tmp_path), tuning_of(tmp_path)
    winner = results[tuning["winner"]]
    assert {result["config"]["batch"] * result["config"]["accumulation"] for result in results} == {64}
    assert {result["config"]["precision"] for result in results} == {"fp32"}
    # Not even the smaller batch fits while its activations are kept, so the search has to recompute them.
    outcomes = [(r["config"]["batch"], r["config"]["activations"], r["status"]) for r in results]
    assert outcomes[:3] == [(64, "keep", "oom"), (32, "keep", "oom"), (32, "recompute", "ok")]
    assert (winner["status"], winner["config"]["activations"]) == ("ok", "recompute")
    assert winner["metrics"]["peak_memory_bytes"] < 180e6
    assert winner["config"]["stop_after"] > 1.9 * results[0]["config"]["stop_after"]
    assert not list(sweep_folder(tmp_path).glob("*/*.pt"))

    client, runs = mlflow_runs(tmp_path)
    places = [run.data.tags["tune"] for run in runs]
    assert places.index("best") == tuning["winner"]
    assert {n for n, place in enumerate(places) if place != "probe"} == {*tuning["front"], tuning["winner"]}
    assert "report.html" in [file.path for file in client.list_artifacts(runs[0].info.run_id)]

    pasted = done.stdout.splitlines()[-1]
    assert pasted == runs[0].data.tags["tune.command"]
    (tmp_path / "again").mkdir()
    assert command(tmp_path / "again", *shlex.split(pasted)[3:]).returncode == 0
    (trained,) = stored_results(tmp_path / "again")
    assert [trained["config"][key] for key in Setting._fields] == [
        winner["config"][k] for k in Setting._fields
    ]
    assert (trained["config"]["memory_limit"], trained["metrics"]["steps"]) == ("200MB", 1)


@pytest.mark.long
@pytest.mark.mps
def test_the_readmes_example_is_no_false_oom(tmp_path):
    """Its limit is below the 1 GiB heaps that MPS opens by default."""
    example = re.search(r"`(tune .*memory_limit=.*?)`", (ROOT / "README.md").read_text())[1]
    done = command(tmp_path, *example.split())
    first = stored_results(tmp_path)[0]
    assert (first["environment"]["device"], first["status"]) == ("mps", "ok"), first["reason"]
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, tuning_of(tmp_path)["command"])


@pytest.mark.slow
def test_an_interrupted_search_goes_on_without_repeating_itself(tmp_path):
    choices = ("batch=16,64", "accumulation=1", "precision=fp32", "activations=keep", "time_budget=45")
    with start(tmp_path, "tune", "model=mlp", "device=cpu", "dataset.limit=200", *choices) as run:
        assert any(line.startswith("#0 ") for line in run.stdout)
        run.send_signal(signal.SIGINT)
        shown, _ = run.communicate(timeout=120)
    assert run.returncode == 130
    assert "python -m runner resume" in shown.splitlines()[-1]
    assert tuning_of(tmp_path)["command"] is None

    done = command(tmp_path, "resume")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1] == tuning_of(tmp_path)["command"]
    ran = [
        (*(result["config"][key] for key in Setting._fields), number in tuning_of(tmp_path)["confirmations"])
        for number, result in enumerate(stored_results(tmp_path))
        if result["status"] == "ok"
    ]
    assert len(ran) == len(set(ran)) >= 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "status", "said"),
    [
        (
            (*DEEP, "batch=256", "precision=fp32", "activations=keep", "memory_limit=100MB"),
            1,
            "no setting fits",
        ),
        (planted("raises"), 1, "no setting trained"),
        (("model=mlp", "device=cuda:99"), 2, "python -m runner tune model=mlp device=auto"),
    ],
    ids=["too large", "broken", "no device"],
)
def test_without_a_winner_there_is_no_command(tmp_path, settings, status, said):
    done = command(tmp_path, "tune", *settings)
    assert done.returncode == status
    assert said in " ".join((done.stdout + done.stderr).split())
    assert "To train with" not in done.stdout
