"""`python -m runner compare` on stored sweeps, read back with independent parsers."""

import csv
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from rich.cells import cell_len
from rich.console import Console
from scipy import stats

from runner.analysis.captions import captions
from runner.analysis.findings import findings
from runner.analysis.formats import as_csv, as_markdown
from runner.cli.compare import main
from runner.cli.progress import ProgressDisplay
from runner.config.stored import stored_spec
from runner.errors import RequestError
from runner.records.files import write_record
from runner.records.outputs import SweepFolder
from tests.support import ROOT, spec_of
from tests.support.stored import compared, grid, profile, scored, store, training, trial

SPEEDS = {16: [100, 102, 98], 32: [200, 190, 210], 64: [101, 97, 104], 128: [50, 51, 52]}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def run(*arguments):
        assert main([str(getattr(argument, "path", argument)) for argument in arguments]) == 0
        output = capsys.readouterr()
        run.stderr = output.err
        return output.out.partition("Report: ")[0]  # The links that follow depend on the folders.

    return run


@pytest.fixture(scope="module")
def repeated(tmp_path_factory):
    trials = [trial({"batch": batch}, speeds[n]) for n in range(3) for batch, speeds in SPEEDS.items()]
    trials.append(trial({"batch": 256}, 9999, status="oom", reason="Out of memory at 256."))
    return store(tmp_path_factory.mktemp("compare") / "repeated", trials, ["batch"])


def rows_of(run, *folders):
    return json.loads(run(*folders, "--format", "json"))


def flowed(text):
    return " ".join(text.split())


def markdown_texts(markdown):
    """The text of each cell and list item; fails if any of it became markup."""
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(markdown)
    inlines = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inlines for child in children} == {"text"}
    return ["".join(child.content for child in children) for children in inlines]


def test_json_has_means_intervals_and_verdicts(run, repeated):
    rows = rows_of(run, repeated)
    assert [row["verdict"] for row in rows] == [None, "faster", "cannot tell", "slower", None]
    assert [row["baseline"] for row in rows] == [True, False, False, False, False]
    quick, failed = rows[1], rows[4]
    ratio = pytest.approx(stats.gmean(SPEEDS[32]) / stats.gmean(SPEEDS[16]))
    assert (quick["batch"], quick["trials"], quick["ok_trials"], quick["ratio"]) == (32, [1, 5, 9], 3, ratio)
    logs = np.log(SPEEDS[32])
    expected = tuple(np.exp(stats.t.interval(0.95, 2, logs.mean(), stats.sem(logs))))
    assert (quick["samples_per_second_low"], quick["samples_per_second_high"]) == pytest.approx(expected)
    assert (failed["status"], failed["reason"]) == ("oom", "Out of memory at 256.")
    assert failed["samples_per_second"] is None


def test_csv_holds_what_json_does(run, repeated):
    rows = rows_of(run, repeated)
    for line, row in zip(csv.DictReader(io.StringIO(run("--format", "csv", repeated))), rows, strict=True):
        assert list(line) == list(row)
        assert line["verdict"] == (row["verdict"] or "")
        assert json.loads(line["samples_per_second_low"] or "null") == row["samples_per_second_low"]


def test_markdown_is_a_table(run, repeated):
    texts = markdown_texts(run(repeated, "--format", "md"))
    assert "1|32|200 ±13%|2.00x|faster|3/3|50.0 MB|90.0%" in "|".join(texts)
    assert "#12: Out of memory at 256." in texts


def test_the_table_has_a_line_per_setting_and_says_why_one_failed(run, repeated):
    lines = [flowed(line) for line in run(repeated).splitlines()]
    assert "# batch samples/s ratio verdict memory val accuracy" in lines
    assert "1 32 200 ±13% 2.00x faster 50.0 MB 90.0%" in lines
    assert "12 256 oom - - - -" in lines
    assert "#12: Out of memory at 256." in lines


def test_one_repeat_gives_no_verdict(run, tmp_path):
    folder = store(tmp_path / "s", [trial({"batch": 8}, 10), trial({"batch": 16}, 500)], ["batch"])
    assert [(row["verdict"], row["samples_per_second_low"]) for row in rows_of(run, folder)] == [
        (None,) * 2
    ] * 2
    text = flowed(run(folder))
    assert not any(word in text for word in ("faster", "slower", "cannot tell", "±"))
    assert "Add repeats=3" in text


def test_failures_stay_out_of_the_baseline_and_the_mean(run, tmp_path):
    failed = {"speed": 9999, "status": "diverged", "reason": "The loss was nan."}
    trials = [trial({"lr": 9.0}, **failed), trial({"lr": 0.1}, 10), trial({"lr": 0.1}, **failed)]
    folder = store(tmp_path / "s", [*trials, trial({"lr": 0.1}, 40)], ["lr"])
    figures = [(row["baseline"], row["samples_per_second"], row["ok_trials"]) for row in rows_of(run, folder)]
    assert figures == [(False, None, 0), (True, pytest.approx(20), 2)]
    assert "#0, #1 (trial 2): The loss was nan." in run(folder)


@pytest.mark.parametrize("columns", [80, 200])
def test_wide_settings_fold_but_figures_stay_whole(run, tmp_path, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    axes = {
        "model": ["mobilenet_v3_small", "模型" * 30],
        "speedups.batched_transforms": [True],
        "batch": [4096],
    }
    axes["precision"] = ["fp32", "bf16"]
    folder = grid(tmp_path / "s", axes, repeats=2)
    text = run(folder)
    assert max(map(cell_len, text.splitlines())) <= 80
    assert "…" not in text
    assert all(f"{row['samples_per_second']:,.0f} " in text for row in rows_of(run, folder)[:3])
    assert all(word in text for word in ("mobilenet_v3_small", "bf16", "precision", "4.12 GB", "accuracy"))


def test_a_terminal_without_unicode_gets_ascii(repeated, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    main([str(repeated.path)])
    assert b"200 +-13%" in sys.stdout.buffer.getvalue()


def test_sweeps_from_two_machines_show_only_what_differs(run, tmp_path):
    here = store(
        tmp_path / "outputs" / "mac",
        [trial({"device": "auto"}, s, machine={"device": "mps"}) for s in (9, 11)],
    )
    other = {
        "cpu": "Xeon",
        "device": "cuda",
        "versions": {"python": "3.12.1", "torch": "2.11.0", "cuda": "13"},
    }
    settings = {"device": "auto", "batch": 128, "data_dir": "/elsewhere", "tracking.experiment": "theirs"}
    store(tmp_path / "far" / "s", [trial(settings, speed, machine=other) for speed in (99, 101)])
    copied = shutil.move(tmp_path / "far" / "s", tmp_path / "from the lab")

    text = flowed(run("mac", copied, here))
    assert "A: mac B: from the lab # device batch samples/s" in text
    assert "B0 cuda 128 100 ±14% 10.05x faster" in text
    assert "The hardware differs. CPU: Apple M2 (A) against Xeon (B)." in text
    assert "Versions differ. torch: 2.13.0 (A) against 2.11.0 (B)." in text
    assert "not interleaved" in text
    rows = rows_of(run, "mac", copied)
    assert [row["environment.torch"] for row in rows] == ["2.13.0", "2.11.0"]
    assert not {"model", "data_dir", "environment.python"} & rows[0].keys()
    assert "The hardware differs" in run.stderr


def test_one_machine_gets_no_warning_and_sweeps_are_not_pooled(run, tmp_path):
    trials = [trial(), trial({"device": "mps"}, machine={"chip": "Apple M2 GPU"})]
    folders = [store(tmp_path / parent / "s", trials, ["device"]) for parent in "ab"]
    assert "differ" not in run(*folders)
    assert [row["sweep"] for row in rows_of(run, *folders)[::2]] == [str(folder.path) for folder in folders]


def test_a_models_arguments_differ_only_within_that_model(tmp_path):
    lenet = trial({"model": "lenet", "model.hidden": [1], "model._target_": "other"})
    assert compared(store(tmp_path / "a", [trial(), lenet])).keys == ["model"]
    assert compared(store(tmp_path / "b", [trial(), trial({"model.hidden": [1]})])).keys == ["model.hidden"]


def test_the_default_is_the_latest_sweep(run, tmp_path):
    for name, started in (("a", 1), ("b", 3), ("c", 2)):
        store(tmp_path / "outputs" / name, [trial()], started=started)
    assert [row["sweep"] for row in rows_of(run)] == ["b"]


def test_a_language_model_shows_tokens_and_perplexity(run, tmp_path):
    metrics = {"val_accuracy": None, "tokens_per_second": 64000.0, "val_perplexity": 4.5}
    folder = store(tmp_path / "s", [trial(metrics=metrics)])
    assert "memory val perplexity" in flowed(run(folder))
    assert {"tokens/s", "64,000", "4.50"} <= set(markdown_texts(run(folder, "--format", "md")))
    assert rows_of(run, folder)[0]["val_perplexity"] == 4.5


def test_a_task_without_accuracy_shows_its_first_score_in_every_format(run, tmp_path):
    trials = [scored({"loss": 9, "rmse": rmse, "mae": 7}, {"lr": 1}) for rmse in (2, 4)]
    folder = store(tmp_path / "s", [*trials, scored({"loss": 9, "rmse": None}, {"lr": 2})], ["lr"])
    lines = [flowed(line) for line in run(folder).splitlines()]
    assert "# lr samples/s ratio memory val rmse" in lines
    assert {"0 1 1,000 1.00x 50.0 MB 3.00", "2 2 1,000 1.00x 50.0 MB -"} <= set(lines)
    assert "memory|val rmse|val loss" in "|".join(markdown_texts(run(folder, "--format", "md")))
    rows = rows_of(run, folder)
    assert [(row["val_rmse"], row["val_accuracy"]) for row in rows] == [(3, None), (None, None)]
    assert (rows[0]["val_mae"], rows[0]["ranked_by"]) == (7, "val_rmse")
    assert next(csv.DictReader(io.StringIO(run(folder, "--format", "csv"))))["val_rmse"] == "3.0"


@pytest.mark.parametrize(
    ("trials", "ending"),
    [
        ([scored({"loss": 2})], "memory val loss"),
        ([scored({"loss": 2, "perplexity": 7.4})], "memory val perplexity"),
        ([trial(scores={"val": {"loss": 2, "accuracy": 0.9, "f1": 0.5}})], "memory val accuracy"),
        ([trial(), scored({"loss": 2, "rmse": 1}, {"lr": 1})], "memory val accuracy val rmse"),
        ([trial(status="oom")], "ratio memory"),
    ],
)
def test_only_scores_that_were_measured_get_a_column(run, tmp_path, trials, ending):
    assert flowed(run(store(tmp_path / "s", trials)).splitlines()[1]).endswith(ending)


def test_a_finished_trial_is_announced_with_its_score(tmp_path):
    folder = store(tmp_path / "s", [trial(), scored({"loss": 2, "rmse": 1.5})])
    console = Console(file=io.StringIO())
    with ProgressDisplay(console) as display, display.following(folder.read()):
        for each in folder.trials():
            display.started(each)
            display.finished(each, each.read_result())
    assert "#0 mlp: ok, 1,000 samples/s, val accuracy 90.0%\n" in console.file.getvalue()
    assert "#1 mlp: ok, 1,000 samples/s, val rmse 1.50\n" in console.file.getvalue()


def test_a_sweep_of_the_first_release_differs_from_todays_only_in_what_was_swept(tmp_path):
    (file,) = ROOT.glob("tests/fixtures/format-1/outputs/*/sweep.json")
    old = SweepFolder(file.parent)
    result, files = trial()
    files["config"] = spec_of(*old.read().arguments[:-1], "lr=0.01").as_config()
    result.config = files["config"]
    assert compared(old, store(tmp_path / "new", [(result, files)])).keys == ["lr"]


@pytest.mark.parametrize(("task", "keys"), [("auto", []), ("regression", ["task"])])
def test_a_sweep_from_before_there_were_tasks_has_task_auto(tmp_path, task, keys):
    result, files = trial()
    for config in (result.config, files["config"]):
        config.pop("task", None)
    old, new = store(tmp_path / "old", [(result, files)]), store(tmp_path / "new", [trial({"task": task})])
    assert compared(old, new).keys == keys


def test_slowdowns_checks_and_diagnoses_are_told(run, tmp_path):
    trials = [
        trial({"epochs": 0}, events=training([1000] * 15 + [700] * 15), profile=profile()),
        trial({"epochs": 1}, events=training([1000] * 30), profile=profile("Use tf32=true.", ["tf32=true"])),
        trial({"epochs": 2}, 5000, verified=False),
    ]
    folder = store(tmp_path / "s", trials, ["epochs"])
    text = flowed(run(folder))
    assert "#0: Slowed by 30%" in text
    assert "#0: Bound by data: loading takes 70% of a step. Try: workers=4 #1: Use tf32=true." in text
    assert text.count("tf32=true") == 1
    assert "2! 2 5,000" in text
    assert "epochs=2 measured fastest" not in text
    assert [row["slowdown"] for row in rows_of(run, folder)] == [pytest.approx(0.3), None, None]


@pytest.fixture(scope="module")
def lone(tmp_path_factory):
    return compared(store(tmp_path_factory.mktemp("compare") / "s", [trial({"lr": -1.5})], ["model", "lr"]))


@given(
    st.lists(st.sampled_from([*"=+-@\t\r\n\"',|\\`*_[]()<>&#!$~ a1", "&amp;", "<b>"]), min_size=1).map(
        "".join
    )
)
def test_the_users_text_stays_text(lone, text):
    lone.rows[0].settings["model"], lone.trials[0].result.warnings = text, [text]
    (row,) = csv.DictReader(io.StringIO(as_csv(lone), newline=""))
    assert row["model"] in (text, f"'{text}")
    assert not row["model"].lstrip().startswith(tuple("=+-@"))
    assert row["lr"] == "-1.5"
    assert {flowed(text), flowed(f"#0: {text}")} <= set(markdown_texts(as_markdown(lone)))


@pytest.mark.parametrize("file", ["metrics.jsonl", "config.yaml", "profile/profile.json"])
def test_a_damaged_extra_is_named_and_left_out(run, tmp_path, file):
    folder = store(tmp_path / "s", [trial(profile=profile())])
    (folder.path / "0" / file).write_text("{oops\n")
    text = run(folder)
    assert "1,000" in text
    assert f"{file.rpartition('/')[2]} is damaged" in text


def test_results_alone_are_enough(run, tmp_path):
    folder = store(tmp_path / "s", [trial({"batch": 8}), trial({"batch": 9})], ["batch"], trials=5)
    for file in [*folder.path.glob("*/config.yaml"), *folder.path.glob("*/metrics.jsonl")]:
        file.unlink()
    assert [(row["batch"], row["warnings"]) for row in rows_of(run, folder)] == [(8, []), (9, [])]
    assert " of 5 trials finished" in run.stderr


def results_alone(folder):
    unneeded = shutil.ignore_patterns("config.yaml", "metrics.jsonl")
    return shutil.copytree(folder.path, folder.path.parent / "bare" / folder.path.name, ignore=unneeded)


@pytest.mark.parametrize("size", [None, 32, 64])
def test_a_copy_of_the_results_alone_compares_as_the_whole_folder_does(run, tmp_path, size):
    cpu = store(tmp_path / "cpu", [trial({"batch": batch}, 100) for batch in (8, 16)], ["batch"])
    asked = {"device": "mps", "dataset.size": size}
    trials = [trial(asked | {"batch": batch}, 10 * batch) for batch in (8, 16)]
    trials += [trial(asked | {"batch": batch}, status="unsupported") for batch in (16, 32)]
    gpu = store(tmp_path / "gpu", trials, ["batch"])
    bare_cpu, bare_gpu = results_alone(cpu), results_alone(gpu)
    for form in ("table", "json"):
        assert run(bare_gpu, "--format", form) == run(gpu, "--format", form)
        whole = run(cpu, gpu, "--format", form)
        assert run(cpu, bare_gpu, "--format", form) == run(bare_cpu, gpu, "--format", form) == whole
    sizes = [row.get("dataset.size") for row in rows_of(run, cpu, bare_gpu)]
    assert sizes == ([32, 32, 64, 64, 64] if size == 64 else [None] * 5)
    assert ("beats the CPU (A) from batch 16" in run.stderr) == (size != 64)


def test_threads_that_no_setting_explains_get_a_warning(run, tmp_path):
    one, two = (store(tmp_path / f"s{n}", [trial(applied={"threads": n})]) for n in (1, 2))
    assert "CPU threads differ, though no setting does: 1 (#A0) against 2 (#B0)." in flowed(run(one, two))
    asked = store(tmp_path / "asked", [trial({"threads": 2}, applied={"threads": 2}), trial()])
    assert "CPU threads" not in run(one, asked)


def test_time_to_target_and_the_other_costs_are_in_every_format(run, tmp_path):
    costs = {"compile_seconds": 12.5, "flops_per_second": 3e9, "ceiling_share": 0.25}
    costs |= {"joules_per_sample": 0.002, "time_to_target_seconds": 14.0}
    trials = [trial({"lr": 1, "target_accuracy": 0.9}, metrics=costs), trial({"target_accuracy": 0.9})]
    folder = store(tmp_path / "s", trials, ["lr"], wall_seconds=61.5)
    text = flowed(run(folder))
    assert "memory val accuracy to target compiling" in text
    assert "50.0 MB 90.0% 14.0 s 12.5 s" in text
    assert "50.0 MB 90.0% not reached -" in text
    assert "# lr J/sample" in text
    assert "0 1 0.00200" in text
    assert "14.0 s|12.5 s|3.00 G|25.0%|0.00200" in "|".join(markdown_texts(run(folder, "--format", "md")))
    reached, missed = rows_of(run, folder)
    assert reached.items() >= (costs | {"reached_target": True, "sweep_wall_seconds": 61.5}).items()
    assert (missed["reached_target"], missed["time_to_target_seconds"]) == (False, None)
    line, _ = csv.DictReader(io.StringIO(run(folder, "--format", "csv")))
    assert {name: float(line[name]) for name in costs} == costs


def test_the_widest_table_keeps_target_and_compile_time_whole(run, tmp_path):
    trials = [
        trial(
            {"lr": lr, "compile": True, "target_accuracy": 0.9},
            speed,
            metrics={"compile_seconds": 101.0, "time_to_target_seconds": seconds},
            memory_is_lower_bound=True,
        )
        for speed in (400_000, 420_000)
        for lr, seconds in ((0.001, 1234.0), (0.003, None), (0.01, 1500.0 if speed == 400_000 else None))
    ]
    text = run(store(tmp_path / "s", trials, ["lr", "compile"]))
    assert max(map(cell_len, text.splitlines())) <= 80
    assert "…" not in text
    assert "409,878 \N{MULTIPLICATION SIGN}/÷1.4 cannot tell >=50.0 MB not reached 101 s" in flowed(text)
    assert "1,500 s (1/2) 101 s" in flowed(text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no sweep in .* yet"),
        (["nowhere"], "no sweep 'nowhere'"),
        (["empty"], "No trial in .*empty has a result"),
        (["damaged"], "result.json is cut off or damaged"),
        (["empty", "--format", "xml"], "invalid choice: 'xml'"),
    ],
)
def test_wrong_requests_get_a_message(run, tmp_path, arguments, message):
    store(tmp_path / "empty", [])
    store(tmp_path / "damaged", [trial()]).trial(0).result_file.write_text("{")
    with pytest.raises(RequestError, match=message):
        run(*arguments)


def test_quick_commands_load_nothing_heavy(tmp_path):
    folder = store(tmp_path / "s", [trial()])
    program = f"""
import sys
from runner.cli.main import main
assert main(["--help"]) == main(["list"]) == main(["compare", {str(folder.path)!r}]) == 0
sys.exit(" ".join(sys.modules.keys() & ["matplotlib", "scipy", "jinja2", "mlflow", "torch"]) or 0)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_repeat_that_this_version_adds_to_a_released_sweep_joins_its_row(tmp_path):
    (released,) = (ROOT / "tests/fixtures/format-1").glob("outputs/*/sweep.json")
    folder = SweepFolder(shutil.copytree(released.parent, tmp_path / "s"))
    config = stored_spec(folder.trial(0), {}).as_config()
    assert config.keys() > folder.trial(0).read_config().keys()
    folder.trial(4).write_config(config)
    write_record(folder.trial(4).result_file, trial()[0].model_copy(update={"config": config}))
    comparison = compared(folder)
    assert [[each.number for each in row.trials] for row in comparison.rows] == [[0, 4], [1], [2]]
    assert comparison.keys == ["lr"]


def test_an_extended_sweep_keeps_apart_the_values_of_a_nested_key(tmp_path):
    trials = [trial(), trial({"hooks": {"mine": {"_target_": "a.B"}}}), trial({"batch": 2})]
    folder = store(tmp_path / "s", trials, ["hooks", "batch"], extensions=[["batch=2"]])
    assert len(compared(folder).rows) == 3


@pytest.mark.parametrize(
    ("method", "compares"), [("mx.get_peak_memory", False), ("the process's peak RSS", True)]
)
def test_a_process_s_growth_is_not_ranked_against_an_allocator_s_peak(tmp_path, method, compares):
    trials = [
        trial({"batch": 1}, memory_method="the process's peak RSS"),
        trial({"batch": 2}, memory_method=method, metrics={"peak_memory_bytes": 10**6}),
    ]
    comparison = compared(store(tmp_path / "a", trials, ["batch"]))
    assert ("the least memory" in " ".join(findings(comparison))) == compares
    assert ("do not compare" in " ".join(captions(comparison))) != compares
