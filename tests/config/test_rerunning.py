import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.config.composer import Composer
from runner.config.rerunning import STORED, write_configs
from runner.spec import Spec
from tests.support import spec_of


def composed_again(spec, folder, *overrides):
    write_configs(spec, folder)
    composer = Composer(overrides, STORED, stored=folder)
    return composer.spec(composer.overrides)


@pytest.mark.parametrize(
    "overrides",
    [
        ["model=resnet18", "optimizer=sgd", "scheduler=step", "lr=1e-8", "memory_limit=1GB"],
        [
            "model=mlp",
            "dataset=table",
            "dataset.path=a b.csv",
            "dataset.target=[2024,'1.50']",
            "metrics=[mae]",
        ],
        ["model=gpt", "dataset=shakespeare", "+hooks.log._target_=mine.Log", "slurm.time=1:30:00"],
        ["model=mlp", "folds=3", "++dataset.folds=3", "++dataset.fold=1", "task=classification"],
    ],
)
def test_stored_settings_compose_to_themselves(tmp_path, overrides):
    spec = spec_of(*overrides)
    assert composed_again(spec, tmp_path) == spec


@settings(max_examples=10)
@given(
    st.lists(
        st.sampled_from(["${lr}", "\\", "1e3", "no", "010", "null", "é: #", "1:30", "~"]), max_size=3
    ).map("".join)
)
def test_text_stays_text(tmp_path_factory, text):
    config = spec_of("model=mlp").as_config()
    config["model"]["note"] = text
    assert (
        composed_again(Spec.model_validate(config), tmp_path_factory.mktemp("conf")).model.arguments["note"]
        == text
    )


def test_overrides_apply_and_the_sweeps_own_settings_do_not_carry_over(tmp_path):
    spec = composed_again(
        spec_of("model=mlp", "repeats=3", "lr=0.5"), tmp_path, "model.hidden=[4]", "optimizer=sgd"
    )
    assert (spec.repeats, spec.lr, spec.optimizer.name, spec.model.arguments["hidden"]) == (
        1,
        0.5,
        "sgd",
        [4],
    )


def test_no_secret_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "abc123def456ghi789")
    spec = spec_of("model=mlp", "+model.token=${oc.env:MY_TOKEN}")
    assert composed_again(spec, tmp_path) == spec
    assert not any("abc123" in file.read_text() for file in tmp_path.rglob("*.yaml"))
