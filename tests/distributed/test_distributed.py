"""One trial over several processes, with gloo, against the same trial in one."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, closing

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runner.data.loaders.sampler import Sampler
from runner.errors import RequestError
from runner.records.files import read_record
from runner.records.outputs import TrialFolder
from runner.records.result import Confusion, Result
from runner.sweep.children import Children
from runner.sweep.launchers.torchrun import check_one_trial
from runner.sweep.supervisor import run_trial
from tests.support import (
    ROOT,
    Trained,
    is_running,
    mlflow_runs,
    odd,
    small,
    spec_of,
    start,
    stored_results,
    sweep_folder,
    targets,
    wait_until,
)
from tests.support.gated import gate
from tests.support.hf_models import chats, tuning
from tests.support.masks import make_masks
from tests.support.pictures import settings
from tests.support.servers import HOST, free_port
from tests.support.tasks import TAGGING
from tests.support.together import model

# With SGD, a gradient that is wrong by a factor shows in the weights.
BASE = (*model("smooth"), "optimizer=sgd", "lr=0.05", "epochs=2", "dataset.val_limit=101")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
TWO, ONE = ("processes=2", "batch=32"), ("batch=64",)
LAID_OUT = ("dataset.limit=130", *model("views"), "speedups.channels_last=true")
WEIGHTS = "+loss.weight=[1,2,3,4,5,6,7,8,9,0]"
# The worst evaluation counts as the best, so that best.pt differs from the last weights.
SCORED = (
    "metrics=[f1,auroc,torchmetrics.Specificity]",
    "ema=0.5",
    "monitor=max:loss",
    "patience=1",
    "epochs=3",
)

ONE_INPUT = odd.use("model", "One")
OWN = {
    "own_loss": (*odd.use("dataset", "samples", "shape=keyed_halves"), *odd.use("model", "Optional")),
    "function": (
        *odd.use("dataset", "samples", "shape=pair"),
        *odd.use("task", "loss_of_first_class", "denominator=tests.support.odd.count_first_class"),
        *ONE_INPUT,
    ),
    "endless": (*odd.use("dataset", "streams", "kind=endless"), *ONE_INPUT, "steps=4"),
    "stream_with_length": (*odd.use("dataset", "streams", "kind=counted"), *ONE_INPUT, "epochs=2"),
}

# What both runs have, what the processes have, and what the single process has.
CASES = {
    "even": (["dataset.limit=192"], TWO, ONE),
    "uneven": (["dataset.limit=170"], TWO, ONE),
    "idle": (["dataset.limit=130", "dataset.val_limit=20"], TWO, ONE),
    "accumulated": (["dataset.limit=170", "clip=0.1"], ("processes=2", "batch=16", "accumulation=2"), ONE),
    "three": (["dataset.limit=150"], ("processes=3", "batch=8", "accumulation=2"), ("batch=48",)),
    "dropped": (
        ["dataset.limit=170", "drop_last=true", "augment=crop_flip", "dataset.holdout=0.1"],
        TWO,
        ONE,
    ),
    "plain": (["dataset.limit=130", "engine=plain"], TWO, ONE),
    "streamed": (["dataset.limit=130", "speedups.resident_data=false", "workers=1"], TWO, ONE),
    "crowded": (["dataset.limit=260", "workers=2"], (*TWO, "stall_timeout=30"), ONE),
    "channels_last": ([*LAID_OUT, "+model.reshapes=true"], TWO, ONE),
    "laid_out_anew": (LAID_OUT, TWO, ONE),
    "scored": (["dataset.limit=130", "dataset.holdout=0.1", *SCORED], TWO, ONE),
    "scored_idle": (["dataset.limit=130", "dataset.val_limit=20", *SCORED], TWO, ONE),
    "weighted": (["dataset.limit=130", WEIGHTS], TWO, ONE),
    "mixed": (
        ["dataset.limit=131", "mixup=1", "cutmix=1", "resized_crop=0.5", "randaugment=9", WEIGHTS],
        TWO,
        ONE,
    ),
    "balanced": (["dataset.limit=130", "balance=sampling"], TWO, ONE),
    "summed": (["dataset.limit=130", "+loss.reduction=sum", "lr=0.001"], TWO, ONE),
    "recomputed": (["dataset.limit=130", "activations=both", "offload.blocks=[layers]"], TWO, ONE),
}


@given(st.integers(1, 99), st.integers(1, 9), st.integers(1, 3), st.integers(2, 5))
def test_each_sample_goes_to_one_process_in_the_step_that_it_has_alone(samples, batch, passes, processes):
    def sampler(**share):
        return Sampler(samples, samples, batch, passes * processes, shuffle=True, **share)

    whole = sampler()
    alone = iter(whole.rows(0)[:, 0].tolist())
    own = [iter(sampler(rank=rank, processes=processes).rows(0)[:, 0].tolist()) for rank in range(processes)]
    for step in range(whole.steps):
        sizes = whole.sizes(step)
        dealt = [next(own[turn % processes]) for turn, size in enumerate(sizes) for _ in range(size)]
        assert dealt == [next(alone) for _ in range(sum(sizes))]
    assert not any(list(rest) for rest in own)


@pytest.mark.parametrize("setting", ["device=mps", "device=cuda:1", "shuffle=global", "profile=true"])
def test_what_needs_one_process_is_refused(setting):
    with pytest.raises(RequestError, match=f"{setting} is for one process"):
        spec_of("processes=2", setting)


def test_under_torchrun_the_request_must_be_one_trial_of_its_size(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert spec_of().processes == 1  # Other schedulers set that too.
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "mine")
    spec = spec_of()
    assert spec.processes == 4
    with pytest.raises(RequestError, match="exactly one trial"):
        check_one_trial([spec, spec], is_local=True)
    with pytest.raises(RequestError, match="processes=2, but torchrun started 4"):
        check_one_trial([spec_of("processes=2")], is_local=True)


def assert_alike(together, alone):
    torch.testing.assert_close(together.weights, alone.weights, rtol=0, atol=2e-6)
    counts = {"steps", "samples_seen", "train_samples", "val_samples", "val_accuracy", "test_accuracy"}
    sums = {"train_loss", "val_loss", "test_loss", "first_gradient_norm"}
    assert together.metrics.model_dump(include=counts) == alone.metrics.model_dump(include=counts)
    assert together.metrics.model_dump(include=sums, exclude_none=True) == pytest.approx(
        alone.metrics.model_dump(include=sums, exclude_none=True), rel=1e-5
    )
    assert together.series("train", "loss") == pytest.approx(alone.series("train", "loss"), rel=1e-5)
    assert together.norms == pytest.approx(alone.norms, rel=1e-5)
    assert together.result.scores["val"] == pytest.approx(alone.result.scores["val"], rel=1e-5)
    assert together.result.best.steps == alone.result.best.steps
    for part, scores in alone.result.best.scores.items():
        assert together.result.best.scores[part] == pytest.approx(scores, rel=1e-5)
    torch.testing.assert_close(
        *(torch.load(each.folder.best_file) for each in (together, alone)), rtol=0, atol=2e-6
    )
    assert read_record(together.folder.confusion_file, Confusion) == read_record(
        alone.folder.confusion_file, Confusion
    )


@pytest.mark.slow
def test_several_processes_learn_and_count_as_one_does(tmp_path, train):
    norm = ("+model.norm=true", "dataset.limit=129", "batch=16")
    cases = {name: (*both, *several) for name, (both, several, _) in CASES.items()}
    cases |= {"normed": (*norm, "processes=2"), "lbfgs": ("optimizer=lbfgs", *TWO)}
    configs = {name: spec_of(*small(*BASE, *overrides)).as_config() for name, overrides in cases.items()}
    tagging = (*TAGGING, "optimizer=sgd", "lr=0.05")
    configs["own_task"] = spec_of(*small(*tagging, "processes=2", "batch=5")).as_config()
    supervised = {kind: (*targets.use(kind), "optimizer=sgd") for kind in ("numbers", "labels", "binary")}
    scenes = settings("masks", make_masks(tmp_path / "scenes", 25, ignores=True))
    pointwise = ("model=lenet", "model._target_=tests.support.masks.Pointwise")
    supervised["masks"] = (*scenes, *pointwise, "optimizer=sgd", "balance=weights", "augment=crop_flip")
    supervised |= {kind: (*overrides, "optimizer=sgd") for kind, overrides in OWN.items()}
    supervised["chats"] = (*tuning(tmp_path / "chats", rows=chats(40)), "adapter=lora", "optimizer=sgd")
    for kind, overrides in supervised.items():
        configs[kind] = spec_of(*small(*overrides, "processes=2", "batch=8")).as_config()
    (tmp_path / "cases.json").write_text(json.dumps(configs))
    with ExitStack() as running:
        for rank in "012":
            program = [sys.executable, "-m", "tests.support.together", tmp_path]
            process = subprocess.Popen(program, cwd=ROOT, env=os.environ | LOOPBACK | {"RANK": rank})
            running.callback(process.kill)
            running.callback(process.wait, 600)

    def together(name):
        folder = TrialFolder(tmp_path / name / "0")
        return Trained(read_record(folder.draft_file, Result), folder)

    for name, (both, _, single) in CASES.items():
        print(name)
        assert_alike(together(name), train(*BASE, *both, *single))
    assert_alike(together("own_task"), train(*tagging, "batch=10"))
    for kind, overrides in supervised.items():
        assert_alike(together(kind), train(*overrides, "batch=16"))
    assert "Process 1 had no room" in " ".join(together("crowded").result.warnings)

    # BatchNorm sees one pass at a time, as it does under accumulation. Only its running statistics differ.
    learned = [
        {name: value for name, value in trained.weights.items() if name.endswith(("weight", "bias"))}
        for trained in (together("normed"), train(*BASE, *norm, "accumulation=2"))
    ]
    torch.testing.assert_close(*learned, rtol=0, atol=2e-6)
    assert (together("lbfgs").result.status, together("lbfgs").result.reason) == (
        "unsupported",
        "LBFGS needs processes=1.",
    )


def supervised(path, *overrides):
    with closing(Children(reuse_imports=True)) as children:
        folder = TrialFolder(path / "0")
        return Trained(run_trial(spec_of(*small(*overrides)), folder, children), folder)


@pytest.mark.slow
@pytest.mark.cuda
def test_two_gpus_learn_as_one_does(tmp_path, train):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA GPUs")
    both = (*BASE, "device=cuda", "dataset.limit=130")
    together, alone = supervised(tmp_path / "two", *both, *TWO), train(*both, *ONE)
    torch.testing.assert_close(together.weights, alone.weights, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "status", "reason"),
    [(0, "killed", "Process 1 was killed by signal 9"), (1, "oom", "In process 1: Out of main memory")],
)
def test_a_process_that_fails_ends_the_trial(tmp_path, seed, status, reason):
    result = supervised(tmp_path, *model("second_fails"), *TWO, f"seed={seed}").result
    assert (result.status, result.reason[: len(reason)]) == (status, reason)


@pytest.mark.long
def test_an_interrupted_trial_leaves_no_process_and_resumes_bit_for_bit(tmp_path):
    overrides = (*BASE, *TWO, "+model.dropout=0.3", "dataset.limit=170", "epochs=60")
    with start(tmp_path, *small(*overrides, *gate(tmp_path))) as process:
        try:
            wait_until((tmp_path / "reached-0").exists)
            descendants = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=120)[1] == ""
        finally:
            process.kill()
    wait_until(lambda: not any(map(is_running, descendants)))
    assert re.match(r"Stopped after step \d+ of 180", stored_results(tmp_path)[0]["reason"])

    # On two nodes, where it began on one.
    (tmp_path / "open").touch()
    assert [status for status, _ in on_two_nodes(tmp_path, "resume")] == [0, 0]
    folder = TrialFolder(sweep_folder(tmp_path) / "0")
    resumed, whole = Trained(folder.read_result(), folder), supervised(tmp_path / "whole", *overrides)
    assert len(resumed.result.resumed_at_steps) == 1
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
    assert resumed.metrics.train_loss == whole.metrics.train_loss
    assert [run.info.status for run in mlflow_runs(tmp_path)[1]] == ["FINISHED"]


def on_two_nodes(folder, *arguments):
    """The exit status and output of each node. The second has a folder of its own, which must stay empty."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += [
        f"--master-addr={HOST}",
        f"--master-port={free_port()}",
        f"--local-addr={HOST}",
        "--no-python",
    ]
    (elsewhere := folder / "second-node").mkdir()
    with ExitStack() as running:
        nodes = []
        for rank, place in enumerate((folder, elsewhere)):
            node = start(place, *arguments, env=LOOPBACK, under=[*torchrun, f"--node-rank={rank}"])
            running.callback(node.terminate)
            nodes.append(node)
        outputs = ["".join(node.communicate(timeout=600)) for node in nodes]
    print(*outputs)
    assert not list(elsewhere.iterdir())
    return [(node.returncode, output) for node, output in zip(nodes, outputs, strict=True)]


@pytest.mark.slow
def test_two_torchrun_nodes_are_one_trial_and_one_run(tmp_path, train):
    both = (*BASE, "dataset.limit=170")
    (first, table), (second, _) = on_two_nodes(tmp_path, *small(*both, "batch=32"))
    assert (first, second, "samples/s" in table) == (0, 0, True)
    folder = TrialFolder(sweep_folder(tmp_path) / "0")
    assert_alike(Trained(folder.read_result(), folder), train(*both, *ONE))
    (run,) = mlflow_runs(tmp_path)[1]
    assert (run.info.status, run.data.params["processes"]) == ("FINISHED", "2")


@pytest.mark.long
def test_a_dead_node_ends_the_trial(tmp_path):
    assert [status for status, _ in on_two_nodes(tmp_path, *small(*model("second_fails")))] == [1, 1]
    (result,) = stored_results(tmp_path)
    assert (result["status"], result["reason"].startswith("Lost contact")) == ("killed", True)


@pytest.mark.long
def test_a_hooks_state_that_cannot_be_resumed_is_only_a_warning(tmp_path):
    hook = "+hooks.keeps={_target_:tests.trial.test_resume.Keeps}"
    result = supervised(tmp_path, *BASE, *TWO, hook, "checkpoint_every=0.001").result
    assert result.status == "ok", result.reason
    assert any("cannot be resumed" in warning for warning in result.warnings)
