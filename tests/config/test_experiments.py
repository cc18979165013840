"""`experiment=` overlays, `name=` and the plan of a cross-validation."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.config.composer import Composer
from runner.config.locations import BUILT_IN
from runner.config.plan import Plan
from runner.errors import RequestError
from runner.records.outputs import OUTPUTS, named_folder


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    return write


def plan(*overrides):
    return Plan(Composer(overrides))


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ("model: mlp\nmodel.hidden: [8]\nbatch: 7\nepochs: 9", "experiment=mine"),
        (
            "# @package _global_\ndefaults:\n- override /model: mlp\n"
            "model: {hidden: [8]}\nbatch: 7\nepochs: 9",
            "+experiment=mine",
        ),
    ],
)
def test_an_experiment_wins_over_the_users_config_and_the_command_line_over_both(write, text, word):
    write("conf/config.yaml", "model: lenet\nbatch: 3\nepochs: 3\nseed: 3")
    write("conf/experiment/mine.yaml", text)
    (spec,) = plan("epochs=2", word).specs
    assert (spec.model.name, spec.model.arguments["hidden"], spec.experiment) == ("mlp", [8], "mine")
    assert (spec.batch, spec.epochs, spec.seed) == (7, 2, 3)


def test_experiments_can_be_swept_build_on_others_and_be_chosen_by_a_recipe(write):
    write("conf/experiment/a.yaml", "defaults: [debug]\nepochs: 2\nname: 1.10")
    write("conf/experiment/b.yaml", "epochs: 3\nname: '1.10'")
    write("recipes/mine.yaml", "experiment: b\nepochs: 50")
    swept = plan("experiment=a,b")
    assert [(spec.epochs, spec.engine, spec.name) for spec in swept.specs] == [
        (2, "plain", "1.10"),
        (3, "fast", "1.10"),
    ]
    assert [spec.experiment for spec in plan("experiment=null,debug").specs] == [None, "debug"]
    assert swept.keys == ["experiment"]
    assert [plan("recipe=mine", *more).specs[0].epochs for more in ([], ["experiment=null"])] == [3, 50]


def test_an_experiment_may_hold_a_sweep(write):
    write("conf/experiment/wide.yaml", "hydra:\n  sweeper:\n    params:\n      batch: [8, 16]")
    assert [spec.batch for spec in plan("experiment=wide").specs] == [8, 16]
    with pytest.raises(RequestError, match="experiment=wide is a sweep of its own"):
        plan("experiment=wide,debug")


@pytest.mark.parametrize("name", sorted(file.stem for file in BUILT_IN.glob("conf/experiment/*.yaml")))
def test_the_built_in_experiments_suit_text_too(name):
    assert plan(f"experiment={name}", "model=gpt", "dataset=shakespeare").specs[0].dataset.val_limit == 128


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("experiment=debgu", "no experiment 'debgu'. Did you mean 'debug'"),
        ("experiment=wrong", r"wrong.yaml, line 2: There is no setting 'epoch'"),
        ("experiment=1", "no experiment '1'"),
        ("folds=1", "greater than or equal to 2"),
        ("folds=3 model=gpt dataset=shakespeare", "cannot be cut into folds"),
        ("name=a${batch} batch=1,2", "name holds for the whole sweep"),
    ],
)
def test_mistakes_get_a_message(write, overrides, message):
    write("conf/experiment/wrong.yaml", "batch: 8\nepoch: 3")
    with pytest.raises(RequestError, match=message):
        plan(*overrides.split())


def test_every_fold_of_every_setting_runs_in_each_repeat():
    planned = plan("folds=3", "batch=8,16", "repeats=2")
    runs = [(spec.batch, spec.dataset.folds, spec.dataset.fold) for spec in planned.specs]
    assert runs[:6] == runs[:5:-1] == [(batch, 3, fold) for batch in (8, 16) for fold in range(3)]
    # A plugin launcher composes each trial from its overrides.
    assert planned.spec_of(planned.trials[4].overrides) == planned.specs[4]


@pytest.mark.parametrize(
    "name", ["a,b", "1.10", "true", 'Ann\'s "best" 100%', "../up", "猫 a=b", "[x]", "f(x)"]
)
def test_a_name_is_text(name):
    assert plan(f"name={name}").specs[0].name == name


@given(st.text(list("a./\\- \0\n%'😀猫"), min_size=1, max_size=200))
def test_any_name_gives_a_plain_folder_in_outputs(name):
    folder = named_folder(name)
    assert folder.parent == OUTPUTS
    assert folder.name[0] not in ".-"
    assert len(folder.name.encode()) <= 255
