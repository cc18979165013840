"""The shipped recipes, and a user's own, from their YAML to the verdict wherever it is shown."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler

from runner.cli.main import main
from runner.config.composer import Composer
from runner.config.plan import Plan
from runner.config.protocol import read_protocol
from runner.data.loaders.sampler import Sampler
from runner.data.sources.files import md5, missing_files
from runner.errors import RequestError
from runner.records.outputs import TrialFolder
from runner.trial.trial import Trial
from tests.data.sources.test_published import MNIST, cifar_files, put
from tests.support import ROOT, command, mlflow_runs, require, sweep_folder
from tests.support.hf_models import save_tiny

RECIPES = sorted(file.stem for file in (ROOT / "recipes").glob("*.yaml"))
# Even one step of these takes many seconds, so CI only composes them.
HEAVY = {"m1_air_five_models", "metal_resnet50", "nanogpt_gpu", "raschka_vgg16", "timm_throughput"}
HEAVY |= {"mlx_resnet20", "torch_and_mlx"}


def planned(name):
    """The settings of a built-in recipe's trials."""
    return Plan(Composer([f"recipe={name}"])).specs


def stand_ins(dataset, data_dir):
    """Small files in the place of the dataset's own, and its description with their checksums."""
    if dataset.name == "shakespeare":
        files = {"input.txt": b"To be, or not to be: that is the question.\n" * 100}
    elif dataset.name == "sms_spam":
        files = {"sms.tsv": b"".join(b"ham\tSee you at %d\nspam\tWin %d now\n" % (n, n) for n in range(10))}
    elif dataset.name == "stsb":
        pairs = b"".join(b'A cat,"A dog, or %d",%d.5\n' % (n, n) for n in range(4))
        files = dict.fromkeys(dataset.download.files, pairs)
    else:
        files = cifar_files(dataset.name) if "cifar" in dataset.name else MNIST
    put(data_dir / dataset.download.folder, files)
    return dataset.download.model_copy(update={"files": {name: md5(files[name]) for name in files}})


def shortened(spec, data_dir, download):
    """One step with two samples per pass. Every other setting stays as the recipe has it."""
    dataset = {"limit": 2 * spec.accumulation, "val_limit": 2, "download": download}
    changes = {"steps": 1, "batch": 2, "workers": 0, "compile": False, "device": "cpu"}
    if spec.dataset.name == "synthetic":
        dataset["size"] = 32  # fp16 convolutions take minutes on most CPUs
    if spec.model.hf:
        kind, layers = ("bert", {}) if "bert" in spec.model.hf.repo else ("gpt2", {"n_layer": 12})
        changes["model"] = spec.model.model_copy(
            update={"repo": str(save_tiny(data_dir / kind, kind, **layers))}
        )
    return spec.model_copy(
        update=changes | {"data_dir": data_dir, "dataset": spec.dataset.model_copy(update=dataset)}
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_composes_and_has_a_setting_that_needs_no_gpu(name):
    protocol = read_protocol(Composer([f"recipe={name}"]))
    assert (protocol is None) == (name == "quickstart")
    trials = protocol.trials if protocol else [spec.as_config() for spec in planned(name)]
    assert {"auto", "cpu"} & {trial["device"] for trial in trials}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name in HEAVY)) for name in RECIPES]
)
def test_every_recipe_trains(tmp_path, name):
    own = planned(name)
    datasets = {spec.dataset.name: spec.dataset for spec in own}
    downloads = {name: each.download and stand_ins(each, tmp_path) for name, each in datasets.items()}
    specs = [shortened(spec, tmp_path, downloads[spec.dataset.name]) for spec in own]
    for number, spec in enumerate({repr(spec): spec for spec in specs}.values()):
        folder = TrialFolder(tmp_path / str(number))
        folder.path.mkdir()
        result = Trial(spec, folder).run()
        assert (result.status, result.metrics.steps) == ("ok", 1), result.reason
        assert result.metrics.samples_seen == 2 * spec.accumulation
        folder.checkpoint_file.unlink()


def test_no_code_knows_a_recipes_name():
    source = "".join(file.read_text() for file in (ROOT / "runner").rglob("*.py"))
    assert [name for name in RECIPES if name in source] == []


def test_list_gives_each_recipes_data_and_cost(capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["list"]) == 0
    listed = " ".join(capsys.readouterr().out.split())
    assert re.search(r"he_resnet20 He et al.*? Data: cifar10\. Cost: \w", listed)
    assert listed.count("Cost:") == len(RECIPES) - 1


def test_resnet20_has_the_papers_parameters(train):
    assert train("model=cifar_resnet", "steps=1", "batch=4").result.applied.parameters == 269_722


def test_a_global_shuffle_draws_as_a_loader_with_a_random_sampler_does():
    torch.manual_seed(123)
    theirs = next(iter(DataLoader(range(50), batch_size=50, sampler=SubsetRandomSampler(range(50)))))
    torch.manual_seed(123)
    assert Sampler(50, 50, 50, shuffle="global").rows(0)[:, 0].tolist() == theirs.tolist()


def test_a_held_out_split_leaves_the_test_set_for_the_end(train):
    whole = train("dataset.limit=1295", "dataset.val_limit=null").metrics
    held = train("dataset.holdout=0.1", "dataset.limit=null", "dataset.val_limit=null").metrics
    assert (held.train_samples, held.val_samples) == (1438 - 143, 143)
    assert (held.test_accuracy, held.test_loss) == (whole.val_accuracy, whole.val_loss)


@pytest.mark.long
def test_raschkas_lenet_gives_his_accuracy_and_losses(tmp_path):
    (spec,) = planned("raschka_lenet")
    require(
        not missing_files(spec.dataset.download, spec.data_dir),
        "MNIST: run `python -m runner recipe=raschka_lenet` once, or set RUNNER_DATA",
    )
    done = command(tmp_path, "recipe=raschka_lenet", "device=cpu", env={"RUNNER_DATA": str(spec.data_dir)})
    assert done.returncode == 0, done.stdout + done.stderr
    sweep = json.loads((sweep_folder(tmp_path) / "sweep.json").read_text())
    accuracy, *losses, _ = (check["ours"] for check in sweep["recipe"]["checks"])
    assert sweep["verdict"] == "matches"
    assert abs(round(100 * accuracy) - 9740) <= 3  # of 10,000 images
    assert losses == pytest.approx([2.3098, 0.2646, 0.1438, 0.1010, 0.0733], abs=3e-4)


@pytest.mark.parametrize(
    ("recipe", "old", "new", "message"),
    [
        ("nanogpt_cpu", "metric: val_loss", "metric: test_loss", "without a test set. Use val_loss"),
        ("raschka_lenet", "epochs: 1", "steps: 400", "without a step 401"),
    ],
)
def test_a_figure_that_cannot_be_measured_is_refused(tmp_path, recipe, old, new, message):
    (tmp_path / "mine.yaml").write_text((ROOT / f"recipes/{recipe}.yaml").read_text().replace(old, new))
    with pytest.raises(RequestError, match=message):
        read_protocol(Composer(["recipe=mine"], config_dir=str(tmp_path)))


def guide_example(folder):
    guide = (ROOT / "docs/writing-recipes.md").read_text()
    path, text = re.search(r"`(recipes/\w+\.yaml)`:\n\n```yaml\n(.*?)```", guide, re.DOTALL).groups()
    (folder / "recipes").mkdir()
    (folder / path).write_text(text)
    return folder / path


@pytest.mark.slow
def test_the_guides_recipe_matches_wherever_the_verdict_is_shown(tmp_path):
    recipe = f"recipe={guide_example(tmp_path).stem}"
    done = command(tmp_path, recipe, "device=cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    sweep = sweep_folder(tmp_path)
    assert json.loads((sweep / "sweep.json").read_text())["verdict"] == "matches"
    for shown in (done.stdout, (sweep / "report.html").read_text(), command(tmp_path, "compare").stdout):
        assert re.search(r"Recipe \w+: matches\.", shown)
        assert "published 96.4%" in " ".join(shown.split())
    (run,) = mlflow_runs(tmp_path)[1]
    assert (run.data.tags["verdict"], run.data.tags["verdict.val_accuracy"][:7]) == ("matches", "matches")


@pytest.mark.slow
def test_a_recipe_that_differs_exits_with_1(tmp_path):
    file = guide_example(tmp_path)
    file.write_text(file.read_text().replace("value: 96.4", "value: 50"))
    done = command(tmp_path, f"recipe={file.stem}", "device=cpu")
    assert done.returncode == 1
    assert json.loads((sweep_folder(tmp_path) / "sweep.json").read_text())["verdict"] == "differs"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("metric: val_accuracy", "metric: val_acuracy", "Did you mean 'val_accuracy'?"),
        ("tolerance:", "tolerence:", "published.references.0.tolerence"),
        ("      value: 96.4\n", "", "either value or by_hardware"),
        ("unit: percent", "unit: percent\n      where: {batch: 7}", "no trial of the recipe"),
        ("unit: percent", "where: {framework: [torch]}", "one value for each key"),
        ("unit: percent", "where: {framework: {name: torch}}", "one value for each key"),
        ("unit: percent", "where: {framework: 'torch,keras'}", "no trial of the recipe"),
        ("unit: percent", "where: {batch: [32, 64]}", "one value for each key"),
        ("metric: val_accuracy", "metric: test_accuracy", "dataset.holdout"),
        ("metric: val_accuracy", "metric: steps_to_target", "target_accuracy"),
        ("metric: val_accuracy", "metric: val_perplexity", "without text"),
        ("val_accuracy\n      unit: percent", "train_loss\n      step: 9", "log_every: 1"),
    ],
)
def test_a_mistake_in_a_recipe_is_named_before_anything_runs(
    tmp_path, monkeypatch, capsys, old, new, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    file = guide_example(Path())
    file.write_text(file.read_text().replace(old, new))
    assert main([f"recipe={file.stem}"]) == 2
    assert message in capsys.readouterr().err
    assert os.listdir() == ["recipes"]  # noqa: PTH208
