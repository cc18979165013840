"""`doctor --report`: what its file holds, what it must not, and that `compare` reads it."""

import getpass
import json
import platform

import pytest

from runner.cli import doctor, doctor_report
from runner.cli.main import main
from runner.common.anonymity import anonymous
from runner.records.checkup import MlxSurvey, StepCheck, Survey
from runner.records.machine_report import MachineReport
from runner.records.result import Environment
from runner.sweep import preflight
from runner.sweep.children import NoAnswerError
from tests.support.stored import store, trial


@pytest.fixture(autouse=True)
def _jane(tmp_path, monkeypatch):
    (home := tmp_path / "Jane Doe").mkdir()
    monkeypatch.chdir(home)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setattr(getpass, "getuser", lambda: "jdoe")
    monkeypatch.setattr(platform, "node", lambda: "Janes-Air.local")


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("No /Users/j/Secret Plan/a.py: retry.", "No <path>: retry."),
        ("File '~/x/y.py', line 3", "File '<path>', line 3"),
        ("See ../up/log and (/tmp/x).", "See <path> and (<path>)."),
        ("JDoe on janes-air, or Janes-Air.local", "<name> on <name>, or <name>"),
        ("12 samples/s and/or 3 GFLOP/s / 2", "12 samples/s and/or 3 GFLOP/s / 2"),
    ],
)
def test_paths_and_names_are_taken_out_of_a_sentence(text, left):
    assert anonymous(text) == left


def written(path, speed, chip, device="mps", problem=None):
    settings = {"device": "auto", "data_dir": str(path.parent / "data"), "tracking.uri": "http://lab/mlflow"}
    rest = {
        "machine": {"chip": chip, "device": device, "git_commit": "c0ffee"},
        "warnings": [f"In {path.parent}"],
    }
    results = [trial(settings | {"batch": b}, speed * b + n, **rest)[0] for n in range(3) for b in (32, 128)]
    report = MachineReport(
        devices={device: Survey(environment=Environment(chip=chip))},
        missing_devices={"cuda": "jdoe may not read /dev/nvidia0."},
        mlx=MlxSurvey(problem=f"No module in {path.parent}/mlx."),
        steps={"model=mlp": StepCheck(problem=problem)},
        sweep=store(path.with_suffix(""), [], ["batch"], trials=6).read(),
        results=results,
    )
    doctor_report.write_and_show(report, path)
    return str(path)


def test_the_file_names_nobody(tmp_path):
    written(file := tmp_path / "Jane Doe" / "a.json", 10, "Apple M2", problem="At Janes-Air:/opt/x.")
    text = file.read_text()
    assert "Apple M2" in text
    assert [word for word in ("/", "Jane", "Doe", "jdoe", "c0ffee") if word in text] == []


def test_a_user_who_is_called_runner_spoils_no_setting(tmp_path, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "runner")
    written(file := tmp_path / "a.json", 10, "Apple M2")
    assert json.loads(file.read_text())["results"][0]["config"]["model"]["_target_"].startswith("runner.")


def test_compare_sets_two_machines_side_by_side(tmp_path, capsys):
    mac = written(tmp_path / "mac.json", 10, "Apple M2", problem="It hung.")
    server = written(tmp_path / "server.json", 40, "NVIDIA T4", "cuda")
    capsys.readouterr()
    assert main(["compare", mac, server, "--format", "json"]) == 0
    rows = json.loads(capsys.readouterr().out)[2:]
    assert [(round(row["ratio"]), row["verdict"]) for row in rows] == [(4, "faster")] * 2
    assert main(["compare", mac, server]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "mac.json: With model=mlp: The step could not be checked. It hung." in text
    assert "damaged" not in text
    assert "NVIDIA T4" in next(tmp_path.rglob("*.html")).read_text()


@pytest.mark.parametrize("content", ["", "{}", "a,b\n1,2", '{"format": 2}'])
def test_another_file_gets_a_message(tmp_path, capsys, content):
    (file := tmp_path / "x.json").write_text(content)
    assert main(["compare", str(file)]) == 2
    assert ("later version" if "format" in content else "doctor --report") in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--report", "batch=8"], "only setting is one device"),
        (["--report", "device=cpu,mps"], "only setting is one device"),
        (["--report", "-cn", "mine"], "takes no configs"),
        (["--report", "--out", "nowhere/a.json"], "Cannot write"),
        (["--report", "--out", "."], "Cannot write"),
        (["--out", "a.json"], "is for --report"),
    ],
)
def test_a_wrong_request_is_refused_at_once(capsys, arguments, message):
    assert main(["doctor", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_the_users_own_conf_does_not_change_the_standard_sweep(tmp_path):
    expected = doctor_report.standard_plan([]).specs
    (folder := tmp_path / "Jane Doe" / "conf" / "experiment").mkdir(parents=True)
    (folder / "benchmark.yaml").write_text("precision: bf16")
    assert doctor_report.standard_plan([]).specs == expected
    assert sum(spec.stop_after for spec in expected) == 60


@pytest.mark.parametrize(
    ("gpu", "arguments", "has_mlx"),
    [("mps", [], True), ("mps", ["device=cpu"], False), (None, [], False), ("cuda", [], False)],
)
def test_mlx_joins_the_sweep_on_a_gpu_that_it_sees(monkeypatch, gpu, arguments, has_mlx):
    survey, checked, swept = Survey(environment=Environment(os="macOS"), precisions=["fp32", "bf16"]), [], []
    monkeypatch.setattr(doctor.Children, "warm_up", lambda _: None)
    monkeypatch.setattr(doctor, "_show_devices", lambda *_, timed: ({"cpu": survey, "mps": survey}, {}))
    monkeypatch.setattr(doctor, "_show_mlx", lambda *_: MlxSurvey(gpu=gpu))
    monkeypatch.setattr(doctor, "_show_step", lambda spec, *_: checked.append(spec) or StepCheck())
    monkeypatch.setattr(doctor_report, "run_standard_sweep", lambda plan, *_: swept.extend(plan.specs) or [])
    assert main(["doctor", "--report", *arguments]) == 0

    in_torch = [spec for spec in swept if spec.framework == "torch"]
    standard = doctor_report.standard_plan(arguments).specs
    assert (len(swept), len(in_torch)) == (12, 6 if has_mlx else 12)
    assert [spec for spec in in_torch if spec not in standard] == []
    assert sum(spec.framework == "mlx" and spec.compile for spec in checked) == 4 * has_mlx
    assert len(json.loads(doctor_report.DEFAULT_FILE.read_text())["steps"]) == len(checked)


def test_a_torch_that_does_not_load_is_reported_too(tmp_path, monkeypatch):
    def crash(*_):
        raise NoAnswerError("Its process exited with code 1.")

    monkeypatch.setattr(preflight, "missing_devices", crash)
    monkeypatch.setattr(doctor.Children, "warm_up", lambda _: None)
    assert main(["doctor", "--report", "--out", str(file := tmp_path / "a.json")]) == 1
    assert json.loads(file.read_text())["devices"]["cpu"]["problem"].startswith("torch does not load")


@pytest.mark.slow
def test_a_real_report(tmp_path, monkeypatch, capsys):
    brief = ("model=mlp", "batch=8,16", "repeats=2", "stop_after=0.1", "dataset.limit=64")
    monkeypatch.setattr(doctor_report, "STANDARD_SWEEP", (*doctor_report.STANDARD_SWEEP[:2], *brief))
    survey = doctor._survey
    monkeypatch.setattr(doctor, "_survey", lambda spec, children, timed: survey(spec, children, False))
    assert main(["doctor", "--report"]) == 0
    (file,) = (tmp_path / "Jane Doe").glob("[!.]*")
    assert "/" not in file.read_text()
    report = json.loads(file.read_text())
    assert report["devices"]["cpu"]["precisions"]
    assert report["steps"]["model=mlp precision=fp32"]["tensors"] > 0
    capsys.readouterr()
    assert main(["compare", file.name, "--format", "json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [(row["batch"], row["ok_trials"], row["samples_per_second"] > 0) for row in rows] == [
        (8, 2, True),
        (16, 2, True),
    ]
