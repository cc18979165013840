"""The user's YAML: read as it was meant, or refused with its file and line."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from runner.cli.main import main
from runner.config.composer import Composer
from runner.config.protocol import read_protocol
from runner.config.yaml_file import read_yaml
from tests.config.test_settings import _in_an_empty_folder, planned, write  # noqa: F401

GLOBAL = "# @package _global_\nbatch: 7\n"


@pytest.mark.parametrize(
    "content",
    [
        GLOBAL.encode(),
        GLOBAL.encode("utf-8-sig"),
        GLOBAL.encode("utf-16"),
        GLOBAL.replace("\n", "\r\n").encode(),
        f"# Mine.\n\n{GLOBAL}".encode(),
        GLOBAL.replace("7", "007").encode(),
    ],
)
@pytest.mark.parametrize("ending", ["yaml", "yml"])
def test_however_a_file_was_saved(tmp_path, content, ending):
    for folder in ("conf/experiment", "recipes"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / f"mine.{ending}").write_bytes(content)
    assert planned("batch", "+experiment=mine") == planned("batch", "recipe=mine") == [7]


@pytest.mark.parametrize(
    ("text", "key", "values"),
    [
        ("", "batch", [64]),
        ("batch: 032", "batch", [32]),
        ("lr: 1e-4", "lr", [0.0001]),
        ("shuffle: no", "shuffle", [False]),
        ("tracking: {experiment: no}", "tracking.experiment", ["no"]),
        ("tracking: {experiment: 1:30}", "tracking.experiment", ["1:30"]),
        ("tracking: {experiment: 2026-01-02}", "tracking.experiment", ["2026-01-02"]),
        ("model: lenet", "model", ["lenet"]),
        ("model: mlp\nmodel.hidden: [8]", "model.hidden", [[8]]),
        ("defaults: [{model: lenet}]", "model", ["lenet"]),
        ("defaults: [{override /model: mlp}]\nmodel: {dropout: 0.5}", "model.dropout", [0.5]),
        ("defaults: [_self_, {optimizer: sgd}]", "lr", [0.01]),
        ("hydra: {sweeper: {params: {batch: [32, 64]}}}", "batch", [32, 64]),
        (
            "hydra: {sweeper: {params: {model.hidden: [[8], [8, 8]]}}}\nmodel: mlp",
            "model.hidden",
            [[8], [8, 8]],
        ),
    ],
)
@pytest.mark.parametrize("file", ["recipes/mine.yaml", "conf/config.yaml"])
def test_a_file_holds_only_what_it_changes(tmp_path, file, text, key, values):
    write(tmp_path / file, text)
    assert planned(key, *["recipe=mine"] * file.startswith("recipes")) == values


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        ("offload: {dir: 1.10}", "offload.dir", "1.10"),
        ("offload.dir: 007", "offload.dir", "007"),
        ("offload: {blocks: [1.10, 1.1]}", "offload.blocks", ["1.10", "1.1"]),
        ("slurm: {time: 1:30:00}", "slurm.time", "1:30:00"),
        ("dataset: csv\ndataset.path: a\ndataset.label_column: 1e3", "dataset.label_column", "1e3"),
        ("dataset: fashion_mnist\ndataset.names: [no, yes, 01]", "dataset.names", ["no", "yes", "01"]),
        ("hydra: {sweeper: {params: {offload.dir: [1.10]}}}", "offload.dir", "1.10"),
        ("vars: &shared {dir: 2.50}\noffload: {<<: *shared}", "offload.dir", "2.50"),
    ],
)
def test_a_setting_that_is_text_keeps_its_spelling(tmp_path, text, key, value):
    write(tmp_path / "recipes/mine.yaml", text)
    assert planned(key, "recipe=mine") == [value]


def test_a_later_file_or_an_override_still_replaces_such_a_setting(tmp_path):
    write(tmp_path / "conf/config.yaml", "offload: {dir: 1.10}")
    write(tmp_path / "recipes/number.yaml", "offload: {dir: 1.100}")
    write(tmp_path / "recipes/nothing.yaml", "offload: {dir: null}")
    found = [
        planned("offload.dir", word)[0] for word in ("recipe=number", "recipe=nothing", "offload.dir=3.0")
    ]
    assert found == ["1.100", None, "3.0"]


def test_the_arguments_of_a_users_factory_keep_their_types_whatever_their_names(tmp_path):
    arguments = {"names": [1, 2], "path": 0.5, "uri": False, "experiment": 3, "label_column": 4}
    write(tmp_path / "conf/model/mine.yaml", yaml.safe_dump({"_target_": "mine.Net", **arguments}))
    assert Composer([]).spec(["model=mine"]).model.arguments == arguments


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("a: 032", {"a": 32}),
        ("a: 08", {"a": 8}),
        ("a: 1:30", {"a": "1:30"}),
        ("a: .5e3", {"a": 500.0}),
        ("on: 1", {"on": 1}),
        ("defaults: [{model: 001}]", {"defaults": [{"model": "001"}]}),
    ],
)
def test_where_omegaconf_alone_would_misread(tmp_path, text, meant):
    write(file := tmp_path / "mine.yaml", text)
    assert read_yaml(file).content == meant != OmegaConf.to_container(OmegaConf.load(file))


def test_a_file_saved_as_windows_1252_is_read_with_a_warning(tmp_path):
    (file := tmp_path / "mine.yaml").write_bytes("data_dir: données\n".encode("cp1252"))
    with pytest.warns(UserWarning, match="mine.yaml is not UTF-8, so it was read as Windows-1252"):
        assert read_yaml(file).content == {"data_dir": "données"}


def test_a_recipe_builds_on_another_and_on_the_users_config(tmp_path):
    write(tmp_path / "conf/config.yaml", "threads: 1\nbatch: 5")
    write(tmp_path / "recipes/shared.yaml", "epochs: 9")
    write(tmp_path / "recipes/mine.yaml", "defaults: [raschka_lenet, shared]\nlr: 0.5")
    found = [planned(key, "+recipes=mine")[0] for key in ("threads", "batch", "epochs", "lr")]
    assert found == [1, 128, 9, 0.5]
    assert planned("model", "recipe=mine", "model=mlp") == ["mlp"]


def test_the_users_files_cannot_change_what_a_built_in_recipe_is_held_to(tmp_path):
    write(tmp_path / "conf/config.yaml", "precision: bf16")
    assert planned("precision", "recipe=raschka_lenet") == ["bf16"]
    assert read_protocol(Composer(["recipe=raschka_lenet"])).trials[0]["precision"] == "fp32"


def test_a_file_on_hydras_search_path_wins(tmp_path):
    write(tmp_path / "other/optimizer/sgd.yaml", "_target_: torch.optim.SGD\nlr: 0.9\n")
    assert planned("lr", "optimizer=sgd", f"hydra.searchpath=[file://{tmp_path}/other]") == [0.9]


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nmps:\n\tfallback: true", "line 3: YAML does not allow a tab"),
        ("batch: 1\nlr: 1\nbatch: 2", "line 3: batch is already set on line 1"),
        ("lr: 1\n\0\udce9", "is not UTF-8 text. Save it as UTF-8"),
        ("lr: 1\nx: \x07", "line 2: YAML does not allow this control character"),
        ("lr: 1\ntimeout: 1:30", "line 2: timeout=1:30: timeout should be a valid number"),
        ("batch:77", "line 1: write `batch: 77`"),
        ("batch:77\nlr: 1", "line 1: write `batch: 77`"),
        ("lr: 1\nbatch=77\nseed: 1", "line 2: write `batch: 77`"),
        ("mps: {fallback:true}", "line 1: write `fallback: true`"),
        ("mps:\n  fallback:true", "line 2: write `fallback: true`"),
        ("batch:\xa077\nlr: 1", "line 1: YAML does not allow a no-break space"),
        ("mps:\n\xa0\xa0fallback: true", "line 2: YAML does not allow a no-break space"),
        ("- batch", "line 1: this is not a setting"),
        ("lr: [1\nseed: 2\n", "line 2: expected ',' or ']'"),
        ("lr: 1\nbach: 3", "line 2: There is no setting 'bach'. Did you mean 'batch'?"),
        ("seed: 1\nlr: 0,001", "line 2: lr=0,001: lr should be a valid number"),
        ("lr: 1\nmps:\n  fallback: perhaps", "line 3: mps.fallback=perhaps"),
        ("lr: 1\ndataset.size: big", "line 2: dataset.size=big"),
        ("seed: 1\nlr: ${nowhere}", "line 2: lr: Interpolation key 'nowhere' not found"),
        ("seed: 1\nlr: ${", "line 2: "),
        ("defaults: config", "line 1: defaults must be a list"),
        ("hydra:\n  searchpath: [file://x]", "line 2: give a further folder with --config-dir"),
        ("lr: !!python/object/apply:os.getpid []", "line 1: could not determine a constructor"),
        ("lr: &a [*a]", "line 1: the settings nest more than 32 deep, or contain themselves"),
        pytest.param("lr: " + "[" * 5000, "line 1: the settings nest more than 32 deep", id="deep"),
        pytest.param(BOMB, "more than 50,000 values", id="aliases"),
        pytest.param("#" * 1_000_001, "larger than 1,000,000 bytes", id="large"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_line(tmp_path, capsys, text, message):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/mine.yaml").write_bytes(text.encode(errors="surrogateescape"))
    assert main(["recipe=mine"]) == 2
    line, *more = capsys.readouterr().err.splitlines()
    assert not more, line
    assert "recipes/mine.yaml" in line
    assert message in line


def test_a_wrong_value_is_blamed_on_where_it_was_given(tmp_path, capsys):
    write(tmp_path / "conf/optimizer/mine.yaml", "_target_: torch.optim.SGD\nmomentum: fast\n")
    assert main(["optimizer=mine"]) == 2
    assert "mine.yaml, line 2: optimizer.momentum=fast" in capsys.readouterr().err
    assert main(["optimizer=mine", "optimizer.momentum=slow"]) == 2
    assert capsys.readouterr().err.startswith("Error: optimizer.momentum=slow")


def test_a_recipe_that_includes_itself_is_refused(tmp_path, capsys):
    write(tmp_path / "recipes/mine.yaml", "defaults: [mine]")
    assert main(["recipe=mine"]) == 2
    assert "include themselves" in capsys.readouterr().err


WORDS = st.text("abc xyz/é:#", min_size=1).filter(lambda word: word == word.strip())
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("klm"), inner),
    max_leaves=8,
)


@given(st.dictionaries(st.sampled_from("klm"), VALUES))
def test_what_pyyaml_writes_is_read_back(tmp_path_factory, settings):
    file = tmp_path_factory.getbasetemp() / "written.yaml"
    file.write_text(yaml.safe_dump(settings))
    assert read_yaml(file).content == settings
