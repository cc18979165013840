"""From what people type to validated settings, or to one clear message."""

import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.cli.main import main
from runner.config.composer import Composer
from runner.config.plan import Plan
from runner.errors import RequestError
from runner.records.result import flatten
from tests.support import command, spec_of


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def planned(key, *overrides):
    return [flatten(spec.as_config())[key] for spec in Plan(Composer(overrides)).specs]


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("device=MPS", "mps"),
        ("device=cuda:1", "cuda:1"),
        ("precision=16", "fp16"),
        ("precision=bf16-mixed", "bf16"),
        ("batch=032", 32),
        ("batch=32.0", 32),
        ("lr=.5", 0.5),
        ("lr=1e-3", 0.001),
        ("tracking.experiment=inf", "inf"),
        ("augment=true", "crop_flip"),
        ("tracking.experiment=1.10", "1.10"),
    ],
)
def test_common_spellings(override, value):
    assert planned(override.partition("=")[0], override) == [value]


def test_the_rate_follows_the_optimizer_unless_it_is_set():
    assert planned("lr", "optimizer=sgd,adam") == [0.01, 0.001]
    assert planned("lr", "optimizer=sgd,adam", "lr=0.5") == [0.5, 0.5]
    assert planned("lr", "optimizer.lr=0.2") == [0.2]
    assert Plan(Composer(["optimizer.lr=0.1,0.2"])).keys == ["lr"]


def test_one_value_will_do_for_a_list():
    assert planned("dataset.mean", "dataset.mean=0.5") == [[0.5]]
    assert planned("model.hidden", "model=mlp", "model.hidden=8,16") == [[8], [16]]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("dataset.path=pets", "These have: dataset=csv, folder, jsonl, masks, npz, table, text."),
        ("optimizer.momentum=0.9", "These have: optimizer=sgd."),
        ("+dataset.path=pets", "no use for dataset.path. For your own data, add dataset=folder"),
        ("dataset.split_seed=1,2", "dataset=digits has no use for dataset.split_seed"),
        ("model=gpt dataset=shakespeare dataset.holdout=0.1", "no use for dataset.holdout"),
        ("lr=0.1 optimizer.lr=0.2,0.3", "lr is given twice"),
        ("batch=range(1,3,0)", "a step other than 0"),
        ("lr=range(start=1,stop=3,step=0.0)", "a step other than 0"),
        ("hydra/sweeper=null", "cannot be empty"),
        ("+hydra.job.env_set.A=1", "Set them in your shell"),
        ("parallel=2 +hydra.callbacks.mine._target_=mine.Callback", "Use hooks"),
    ],
)
def test_a_setting_that_cannot_apply_says_where_it_would(overrides, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        Plan(Composer(overrides.split()))


@settings(max_examples=20)  # Each example composes a config.
@given(st.text(" ,=()'\"#&é中~\\:%?[]{}*a", min_size=1, max_size=8))
def test_a_path_stays_as_typed(name):
    assert str(spec_of(f"data_dir=/data/{name}x").data_dir) == f"/data/{name}x"


@pytest.mark.parametrize("name", ["a,b", "x=1", "copy (1)", "it's", "#1 & 2", "données", "数据", "~x"])
def test_a_path_stays_as_typed_under_any_key(tmp_path, name):
    (tmp_path / f"{name}.pt").touch()
    assert planned("model.file", f"+model.file={name}.pt") == [f"{name}.pt"]


def test_paths_that_each_exist_are_a_sweep(tmp_path):
    for name in ("é", "b c"):
        (tmp_path / name).mkdir()
    assert planned("data_dir", "data_dir=é,b c") == [str(tmp_path / "é"), str(tmp_path / "b c")]


def test_data_dir_follows_the_environment(monkeypatch):
    monkeypatch.setenv("RUNNER_DATA", "/mnt/sets")
    assert planned("data_dir") == ["/mnt/sets"]


def test_sweeps_expand_as_in_hydra():
    assert planned("batch", "batch=range(16,49,16)", "seed=0,1") == [16, 16, 32, 32, 48, 48]
    assert planned("batch", "batch=32,", "64") == [32, 64]
    assert planned("model", "model=glob(vgg1?)") == ["vgg11", "vgg13", "vgg16", "vgg19"]
    assert planned("batch", "recipe=quickstart") == [32, 64, 128]
    assert planned("batch", "recipe=quickstart", "batch=8") == [8]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bach=3", "no setting 'bach'. Did you mean 'batch'?"),
        ("+bach=3", "no setting 'bach'. Did you mean 'batch'?"),
        ("momentum=0.5", "Did you mean 'optimizer.momentum'?"),
        ("model=resnet19", "no model 'resnet19'. Did you mean 'resnet18'?"),
        ("dataset=MNIST", "Did you mean 'mnist'?"),
        ("model=", "model cannot be empty"),
        ("batch=abc", "batch=abc: batch should be a valid integer."),
        ("batch=32,0", "batch=0: batch should be greater than or equal to 1."),
        ("batch=true", "batch should be a number"),
        ("batch=[32,64]", "batch=[32,64]: batch should be a valid integer"),
        ("lr=nan", "lr should be a finite number"),
        ("precision=fp8", "precision should be fp32, bf16 or fp16"),
        ("device=null", "device should be auto, "),
        ("optimizer=sgd optimizer.momentum=fast", "optimizer.momentum should be a valid number"),
        ("model=mlp model.dropout=2", "model.dropout should be less than 1"),
        ("model=alexnet dataset.size=32", "Use dataset.size=63"),
        ("model=vit_b_16 dataset.size=40", "Use dataset.size=48"),
        ("stop_at_target=true", "needs a target"),
        ("batch=32,64 batch=8", "batch is given twice"),
        ("batch = 32", "Write key=value"),
        ("lr=(", "Cannot read 'lr=('"),
        ("lr=interval(0,1)", "needs a searching sweeper"),
        ("seed=range(1000000000)", "more than 10,000 trials"),
        ("seed=range(0)", "has no values"),
        ("lr=${nowhere}", "nowhere"),
        ("recipe=quickstrat", "Did you mean 'quickstart'?"),
        ("--config-dir nowhere", "is not a folder"),
        ("--bogus", "There is no flag --bogus"),
        ("--batch=32", "Settings have no dashes: batch=32."),
        ("batch=" + "[" * 2000 + "]" * 2000, "nest too deeply"),
        ("-cn confg", "Did you mean 'config'?"),
        ("recipe=quickstart,he_resnet20", "one recipe per command"),
        ("batch=", "batch should be a valid integer"),
        ("lst", "Did you mean 'list'?"),
        ("ui", "There is no sweep"),
    ],
)
def test_a_wrong_request_gets_one_message_and_nothing_runs(arguments, message, capsys, tmp_path):
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_flags_work_in_any_position(capsys):
    assert main(["model=mlp", "--cfg", "job", "device=cpu", "-m", "batch=8,16", "--resolve"]) == 0
    trials = list(yaml.safe_load_all(capsys.readouterr().out))
    assert [(trial["batch"], trial["device"], trial["lr"]) for trial in trials] == [
        (8, "cpu", 0.001),
        (16, "cpu", 0.001),
    ]


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("--help", "accumulation: 1"),
        ("--hydra-help", "hydra/launcher"),
        ("--info defaults", "model/resnet18"),
    ],
)
def test_hydras_help(arguments, shown, capsys):
    assert main(arguments.split()) == 0
    assert shown in capsys.readouterr().out


def test_a_users_files_add_options_and_win(tmp_path, capsys):
    write(tmp_path / "conf/model/resnet18.yaml", "# Mine.\n_target_: mine.net\n")
    write(tmp_path / "conf/optimizer/sgd.yaml", "_target_: torch.optim.SGD\nlr: 0.7\n")
    write(tmp_path / "other/optimizer/sgd.yaml", "_target_: torch.optim.SGD\nlr: 0.9\n")
    write(tmp_path / "recipes/short.yaml", "defaults: [config, _self_]\nepochs: 1\n")
    assert planned("model._target_") == ["mine.net"]
    assert planned("lr", "optimizer=sgd") == [0.7]
    assert planned("epochs", "recipe=short") == [1]
    assert Plan(Composer(["optimizer=sgd"], config_dir="other")).specs[0].lr == 0.9
    assert main(["list"]) == 0
    listed = capsys.readouterr().out
    assert all(word in listed for word in ("Mine.", "short", "quickstart", "vgg16", "cifar100"))


@pytest.mark.parametrize("argument", ["--help", "list", "bach=3"])
def test_quick_commands_import_nothing_heavy(tmp_path, argument):
    imported = command(tmp_path, argument, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    modules = {line.rpartition("|")[2].strip() for line in imported.splitlines()}
    assert "runner.cli.main" in modules
    assert not modules & {"torch", "mlflow", "numpy", "matplotlib", "scipy"}


def test_a_terminal_without_accents_shows_them_escaped(tmp_path):
    write(tmp_path / "recipes/mine.yaml", "# Chèvre.\n")
    done = command(tmp_path, "list", env={"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, "Ch\\xe8vre" in done.stdout) == (0, True)
