"""`activations=` in whole trials, beside the rest of the product."""

import os
import platform
import signal
import tempfile

import psutil
import pytest
import torch

from runner.backends.torch import activations
from runner.errors import RequestError
from runner.records.files import read_record
from runner.records.profile import Profile
from runner.tools.doctor.probes import check_step
from runner.trial.trial import Trial
from tests.support import Trained, command, small, spec_of, start, stored_results
from tests.support.stacks import MODES, ON_DISK, assert_same

DISK = f"offload.dir={ON_DISK}"
# The allocator's settings would outlast a trial in this process.
HERE = (DISK, "offload.release_memory=false")
NOISY = (
    "model=lenet",
    "model._target_=tests.support.stacks.noisy_resnet",
    "dataset.limit=42",
    "dataset.val_limit=8",
)
DEEP = ("model=lenet", "model._target_=tests.support.stacks.deep", "dataset=synthetic", "dataset.val_limit=8")


@pytest.fixture
def gpt(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("to be, or not to be, that is the question. " * 200)
    shape = ("model.layers=2", "model.width=128", "model.dropout=0.1", "dataset.val_limit=4", "batch=4")
    return ("model=gpt", "dataset=text", f"dataset.path={text}", "steps=3", *shape)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_saved_weights_equal_those_of_keep(train, device, precision, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    same_kernels = ("speedups.cuda_graph=false", "speedups.cudnn_benchmark=false")
    common = (*NOISY, *HERE, *same_kernels, f"device={device}", f"precision={precision}")
    common += ("batch=8", "accumulation=2", "clip=1")
    kept = train(*common)
    for mode in MODES:
        trained = train(*common, f"activations={mode}")
        assert_same(trained.weights, kept.weights)
        assert trained.metrics.val_loss == kept.metrics.val_loss
        assert bool(trained.result.applied.recomputed_blocks) == (mode != "disk")
        assert bool(trained.metrics.spill_bytes_per_step) == (mode != "recompute")


def test_a_gpt_with_its_optimizers_state_on_disk(train, device, gpt):
    common = (*gpt, *HERE, f"device={device}", "speedups.cuda_graph=false", "untimed_steps=1")
    kept = train(*common)
    for mode in MODES:
        trained = train(*common, f"activations={mode}", "offload.optimizer_state=true")
        assert trained.result.applied.optimizer_state_spilled is (None if mode == "recompute" else True)
        # A GPU adds up the gradients of attention and embeddings in any order.
        tolerance = 1e-3 if device == "cuda" else 0
        torch.testing.assert_close(trained.weights, kept.weights, rtol=0, atol=tolerance)
        assert trained.metrics.flops_per_sample == kept.metrics.flops_per_sample > 0


def test_speed_ups_that_cannot_apply_are_left_out_and_named(train, device):
    one_layer = ("model=lenet", "model._target_=tests.support.stacks.OneLayer")
    result = train(*one_layer, *HERE, f"device={device}", "activations=disk", "compile=true").result
    left_out = result.applied.speedups_left_out
    assert result.status == "ok"
    assert "activations=disk" in left_out["compile"]
    assert any("Trained without compile" in sentence for sentence in result.warnings)
    assert ("cuda_graph" in left_out) == (device == "cuda")
    assert result.applied.speedups["fused_optimizer"]


def test_fp16_skips_the_same_steps(train, device):
    common = (
        *HERE,
        f"device={device}",
        "precision=fp16",
        "speedups.cuda_graph=false",
        "batch=128",
        "steps=3",
    )
    spilled = train(*common, "activations=both", "offload.optimizer_state=true")
    assert_same(spilled.weights, train(*common).weights)


def test_the_bytes_of_a_step_are_those_that_autograd_saves(train):
    metrics = train(*DEEP, *HERE, "activations=disk", "batch=8", "accumulation=2", "steps=2").metrics
    # Each of 16 blocks saves its input and two tensors 16 times as wide.
    assert metrics.spill_bytes_per_step == pytest.approx(16 * 16 * 3072 * 4 * (1 + 16 + 16), rel=0.02)
    assert metrics.spill_bytes == 2 * metrics.spill_bytes_per_step


def test_only_a_run_that_writes_much_is_warned_of_wear(train, monkeypatch):
    monkeypatch.setattr(activations, "_WEARING_BYTES", 120e6)
    short, long = (train(*DEEP, *HERE, "activations=disk", "batch=8", f"steps={n}") for n in (2, 3))
    assert not any("SSD" in sentence for sentence in short.result.warnings)
    assert any("SSD" in sentence for sentence in long.result.warnings)
    assert long.series("wear", "planned_bytes") == [pytest.approx(long.metrics.spill_bytes, rel=0.02)]


def test_the_warning_counts_the_optimizers_state_and_not_steps_that_will_never_run(train, monkeypatch):
    monkeypatch.setattr(activations, "_WEARING_BYTES", 1)
    common = (*HERE, "activations=disk", "offload.optimizer_state=true", "batch=100")
    trained = train(*common, "steps=20")
    assert trained.series("wear", "planned_bytes") == [pytest.approx(trained.metrics.spill_bytes, rel=0.1)]
    assert train(*common, "steps=1000000", "stop_after=0.01").series("wear", "planned_bytes") == [70e6]


@pytest.mark.parametrize(
    "settings",
    [
        ("optimizer=lbfgs", "optimizer.max_iter=3", "lr=0.05"),
        ("loss.label_smoothing=0.1", "loss.weight=[1,2,3,4,5,6,7,8,9,10]", "accumulation=2"),
    ],
    ids=["closure", "weighted loss"],
)
def test_closures_and_losses_learn_the_same(train, settings):
    common = (*NOISY, *HERE, *settings, "batch=16", "steps=3")
    assert_same(
        train(*common, "activations=both", "offload.optimizer_state=true").weights, train(*common).weights
    )


@pytest.mark.mac
def test_a_resumed_trial_learns_and_counts_the_same(train):
    common = (*NOISY, *HERE, "activations=both", "offload.optimizer_state=true", "batch=16", "steps=4")
    whole, stopped = train(*common), train(*common, "+hooks.stop._target_=tests.support.stacks.Stops")
    assert stopped.result.status == "interrupted"
    resumed = Trial(spec_of(*small(*common)), stopped.folder).run()
    assert resumed.resumed_at_steps == [2]
    assert_same(Trained(resumed, stopped.folder).weights, whole.weights)
    assert resumed.metrics.spill_bytes_per_step == pytest.approx(whole.metrics.spill_bytes_per_step, rel=0.1)


@pytest.mark.parametrize("mode", MODES)
def test_the_profiler_sees_fewer_activations(train, device, mode):
    settings = ("+model.depth=3", "batch=8", "steps=2", "profile=true", "profiler.steps=1", "precision=bf16")
    trained = train(*DEEP, *HERE, *settings, f"device={device}", f"activations={mode}")
    profile = read_record(trained.folder.profile_file, Profile)
    assert profile, trained.result.warnings
    assert profile.memory_bytes["activations"] < 3 * 8 * 3072 * 2 * 33 / 5
    assert any(layer.name == "2.0.layers.1" and layer.backward_ms > 0 for layer in profile.layers)


@pytest.mark.parametrize("mode", MODES)
def test_the_step_passes_the_check_against_the_cpu(device, mode, gpt):
    for model in ((*NOISY, "batch=8", "accumulation=2"), gpt):
        check = check_step(spec_of(*small(*model, *HERE, f"device={device}", f"activations={mode}")))
        assert check.passed, check.verdict
        assert check.warnings == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "device", [pytest.param("mps", marks=pytest.mark.mps), pytest.param("cuda", marks=pytest.mark.cuda)]
)
def test_a_gpu_holds_a_fraction_of_the_memory(train, device):
    """The CPU's RSS needs a process of its own, so the test of the real command covers that."""
    common = (*DEEP, *HERE, f"device={device}", "speedups.cuda_graph=false", "batch=64", "steps=2")
    if device == "cuda":
        train(*common)  # cuBLAS keeps its workspace.
    kept, *others = (train(*common, f"activations={mode}").metrics for mode in ("keep", *MODES))
    assert all(4 * metrics.peak_memory_bytes < kept.peak_memory_bytes for metrics in others)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("activations=ram", "activations should be keep, recompute, host, disk or both"),
        ("offload.blocks=[]", r"offload.blocks should name modules, as in \[layer1,layer2\]"),
        ("offload.blocks=true", "offload.blocks should name modules"),
    ],
)
def test_a_wrong_setting_names_the_fix(override, message):
    with pytest.raises(RequestError, match=message):
        spec_of(override)


def test_blocks_as_people_type_them():
    assert spec_of("offload.blocks=layer1").offload.blocks == ("layer1",)
    assert spec_of("offload.blocks=[3,blocks.*]").offload.blocks == ("3", "blocks.*")


@pytest.mark.long
def test_the_real_command_sweeps_the_modes_in_less_memory(tmp_path):
    sweep = ("activations=keep,recompute,disk,both", "batch=128", "steps=2")
    done = command(tmp_path, *small(*DEEP, DISK, *sweep))
    assert done.returncode == 0, done.stdout + done.stderr
    kept, *others = stored_results(tmp_path)
    for result in others:
        assert result["metrics"]["train_loss"] == kept["metrics"]["train_loss"]
        if platform.libc_ver()[0] == "glibc":
            assert result["applied"]["releases_memory"]
            assert 4 * result["metrics"]["peak_memory_bytes"] < kept["metrics"]["peak_memory_bytes"]


@pytest.mark.slow
def test_a_long_run_warns_at_once_and_a_kill_leaves_no_file(tmp_path):
    ON_DISK.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ON_DISK) as folder:
        settings = small(*DEEP, f"offload.dir={folder}", "activations=disk", "batch=8", "steps=100000")
        with start(tmp_path, *settings, "timeout=60") as process:
            assert any("wears an SSD" in line for line in process.stdout)
            # The newest of the parent's descendants is the trial.
            family = psutil.Process(process.pid).children(recursive=True)
            trial = max(family, key=lambda child: (child.create_time(), child.pid))
            os.kill(trial.pid, signal.SIGKILL)
            process.communicate(timeout=120)
        assert os.listdir(folder) == []  # noqa: PTH208
    assert stored_results(tmp_path)[0]["status"] == "killed"


@pytest.mark.slow
@pytest.mark.skipif(platform.system() != "Linux", reason="needs /dev/shm")
def test_a_folder_in_ram_gets_one_sentence(tmp_path):
    done = command(tmp_path, *small("activations=disk", "offload.dir=/dev/shm"))
    assert done.returncode == 1
    assert "/dev/shm is held in RAM" in done.stdout
    assert "Traceback" not in done.stdout + done.stderr
