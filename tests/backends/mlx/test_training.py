"""MLX trials beside PyTorch's. The real library runs here, on its CPU build."""

import signal

import mlx.core as mx
import numpy as np
import pytest
import torch

import runner
from runner.errors import STOP_SIGNAL
from runner.trial.trial import Trial
from tests.backends.mlx.models import own
from tests.inference.conftest import finished
from tests.support import Trained, small, spec_of, targets

# 20 steps on one shape of batch, since each shape takes a second to translate.
TWENTY = ("steps=20", "batch=10", "log_every=1", "dataset.limit=100", "dataset.val_limit=20")
DIGITS = (*TWENTY, "dataset.size=8")
GPT = ("model=gpt", "model.layers=2", "model.width=16", "dataset=text", "dataset.context=8")

slow, long = pytest.mark.slow, pytest.mark.long


@pytest.fixture
def text(tmp_path):
    (file := tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog, twice. " * 60)
    return f"dataset.path={file}"


def assert_alike(found, expected, tolerance=1e-4):
    assert found.result.status == "ok", found.result.reason
    assert len(expected.series("train", "loss")) == 20
    for curve in (("train", "loss"), ("train", "lr"), ("val", "loss")):
        assert found.series(*curve) == pytest.approx(expected.series(*curve), abs=tolerance)
    assert found.norms == pytest.approx(expected.norms, rel=10 * tolerance)
    torch.testing.assert_close(found.weights, expected.weights, rtol=0, atol=10 * tolerance)
    for key in ("parameters", "trained_parameters"):
        assert getattr(found.result.applied, key) == getattr(expected.result.applied, key)


@pytest.mark.parametrize(
    "settings",
    [
        (*own("residual"), "accumulation=2", "clip=0.1", "augment=crop_flip", "decay=matrices"),
        (*own("Remembering"), "eval_every=5"),
        pytest.param((*own("residual"), "ema=0.8", "eval_every=5"), marks=slow),
        pytest.param(("ema=0.8", "compile=true"), marks=long),
        pytest.param(("model=lenet", "dataset.size=16"), marks=long),
        pytest.param(("model=convnet", "optimizer=sgd", "engine=plain"), marks=long),
        (*own("Linear"), "optimizer=sgd", "scheduler=one_cycle", "optimizer.weight_decay=0.1", "mixup=0.4"),
        pytest.param(("balance=weights", "loss.label_smoothing=0.1", "accumulation=4"), marks=slow),
        pytest.param(("+loss.reduction=sum", "batch=15", "accumulation=2", "engine=plain"), marks=long),
        pytest.param(("model=simplecnn", "compile=true"), marks=long),
        pytest.param((*own("residual"), "activations=recompute", "compile=true"), marks=long),
        pytest.param((*own("vision_transformer"), "optimizer=sgd"), marks=long),
        pytest.param(("model=cifar_resnet", "model.depth=8", "optimizer=sgd", "lr=0.001"), marks=long),
    ],
    ids=lambda settings: " ".join(settings)[-60:],
)
def test_losses_follow_torchs(train, in_mlx, settings):
    assert_alike(in_mlx(*DIGITS, *settings), train(*DIGITS, *settings, "compile=false"))


def test_a_language_models_losses_follow_torchs(train, in_mlx, text):
    found = in_mlx(*TWENTY, *GPT, text)
    assert_alike(found, train(*TWENTY, *GPT, text))
    assert found.metrics.tokens_per_second == pytest.approx(8 * found.metrics.samples_per_second)


@pytest.mark.parametrize(
    "kind", ["numbers", *(pytest.param(kind, marks=long) for kind in ("labels", "binary"))]
)
def test_other_tasks_follow_torch(train, in_mlx, kind):
    settings = (*TWENTY, *targets.use(kind))
    found, expected = in_mlx(*settings), train(*settings)
    assert_alike(found, expected)
    assert found.result.scores["val"] == pytest.approx(expected.result.scores["val"], abs=1e-4)


@long
def test_an_lstm_follows_torch(train, in_mlx, tmp_path):
    sequences = np.random.default_rng(0).normal(size=(150, 5, 3)).astype("float32")
    np.savez(tmp_path / "data.npz", x=sequences, y=np.arange(150) % 3)
    data = ("dataset=npz", f"dataset.path={tmp_path / 'data.npz'}", "dataset.images=false")
    settings = (*TWENTY, *data, f"data_dir={tmp_path}", "model=lstm")
    assert_alike(in_mlx(*settings), train(*settings))


@long
def test_segmentation_follows_torch(train, in_mlx, tmp_path):
    from tests.support.masks import make_masks

    data = ("dataset=masks", f"dataset.path={make_masks(tmp_path / 'masks', 24, ignores=True)}")
    settings = (*TWENTY, *data, f"data_dir={tmp_path}", "model=unet", "optimizer=sgd", "lr=0.0001")
    assert_alike(in_mlx(*settings), train(*settings))


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp16", "float16"), pytest.param("bf16", "bfloat16", marks=long)]
)
def test_half_precision_keeps_weights_in_fp32(train, in_mlx, precision, dtype):
    """Dead units have zero gradients, with which Adam gives NaN in fp16."""
    found, exact = in_mlx(*DIGITS, f"precision={precision}"), train(*DIGITS)
    assert {weight.dtype for weight in found.weights.values()} == {torch.float32}
    assert (found.result.applied.output_dtype, found.result.applied.loss_scaling) == (
        dtype,
        precision == "fp16",
    )
    assert found.series("train", "loss") == pytest.approx(exact.series("train", "loss"), abs=0.02)
    assert found.series("train", "loss") != pytest.approx(exact.series("train", "loss"), abs=1e-6)


@slow
def test_steps_that_overflow_are_skipped_as_in_torch(train, in_mlx):
    settings = (*DIGITS, *own("Linear"), "precision=fp16", "+loss.reduction=sum")
    found, expected = in_mlx(*settings), train(*settings)
    assert 1 not in {step for step, norm in expected.norms.items() if norm is not None and norm < 1e30}
    torch.testing.assert_close(found.weights, expected.weights, rtol=0, atol=3e-4)


class Stopping:
    """A constant rate. MLX trials take no hooks, so this is how a test acts in mid-training."""

    stops = False

    def __init__(self, lr, warmup_steps):
        self.lr = lr

    def __call__(self, step):
        if step == 6 and self.stops:
            signal.raise_signal(STOP_SIGNAL)
        return self.lr


@slow
@pytest.mark.parametrize(
    "model", [own("residual"), pytest.param(own("MlxNet"), marks=long)], ids=["torch", "mlx"]
)
def test_a_resumed_trial_goes_on_as_if_it_had_not_stopped(in_mlx, monkeypatch, model):
    settings = (
        *DIGITS,
        *model,
        "+model.dropout=0.3",
        "ema=0.8",
        "scheduler=constant",
        f"scheduler._target_={__name__}.Stopping",
    )
    with monkeypatch.context() as patch:
        patch.setattr(Stopping, "stops", True)
        stopped = in_mlx(*settings)
    assert stopped.result.status == "interrupted"
    spec = spec_of(*small("framework=mlx", "compile=false", *settings))
    resumed, whole = Trained(Trial(spec, stopped.folder).run(), stopped.folder), in_mlx(*settings)
    assert 6 <= resumed.result.resumed_at_steps[0] < 20
    assert resumed.series("train", "loss") == whole.series("train", "loss")
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


@long
@pytest.mark.parametrize("ema", ["ema=null", "ema=0.1"])
def test_the_best_weights_are_those_of_the_best_evaluation(train, in_mlx, ema):
    settings = (*DIGITS, "optimizer=sgd", "lr=0.3", "scheduler=constant", "eval_every=2", "monitor=loss", ema)
    found, expected = in_mlx(*settings), train(*settings)
    assert found.result.best.steps == expected.result.best.steps < 20
    torch.testing.assert_close(
        *(torch.load(each.folder.best_file) for each in (found, expected)), rtol=0, atol=1e-4
    )


def test_an_own_module_trains_and_predicts(tmp_path):
    settings = (*DIGITS, *own("MlxNet"), "+model.frozen=true", "lr=0.01", "eval_every=20")
    trained = finished(tmp_path, "framework=mlx", "compile=false", *settings)
    losses, applied = trained.series("train", "loss"), trained.result.applied
    assert sum(losses[-5:]) < sum(losses[:5]) / 2
    assert applied.parameters - applied.trained_parameters == 4 * 27 + 4
    assert trained.weights["blocks.0.norm.running_mean"].any()

    loaded = runner.load(trained.folder.path).module
    module, images = loaded.mlx.eval(), torch.randn(2, 3, 8, 8)
    assert module.head.weight.tolist() == trained.weights["head.weight"].tolist()
    expected = module(mx.array(images.permute(0, 2, 3, 1)))
    torch.testing.assert_close(loaded(images), torch.tensor(expected.tolist()))


def test_an_own_modules_state_is_saved_and_its_fixed_parts_stay(in_mlx):
    trained = in_mlx(*DIGITS, *own("MlxAssorted"), "steps=3")
    assert trained.weights["calls"] == 3
    assert trained.weights["first.weight"].dtype == torch.uint32
    assert not trained.weights["norm.running_mean"].any()
    assert trained.result.applied.trained_parameters == 4 * 4 + 4 * 10


def test_a_trial_stops_at_its_memory_limit(in_mlx, monkeypatch):
    """MLX itself allocates past its limit. The process's own size is kept out of it here."""
    monkeypatch.setattr("runner.devices.cpu.Cpu.check_limit", lambda self: None)
    # The weights take 2.4 MB, and their gradients and Adam's two moments as much each.
    settings = (*DIGITS, "model.hidden=[3000]", "steps=2")
    stopped, done = (in_mlx(*settings, f"memory_limit={limit}").result for limit in ("9MB", "40MB"))
    assert stopped.status == "oom"
    assert "memory_limit=9MB" in stopped.reason
    assert "activations=recompute" in stopped.reason
    assert "disk" not in stopped.reason
    assert done.status == "ok"
    assert 9.6e6 < done.metrics.peak_memory_bytes < 40e6


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (("activations=disk", "threads=1"), "cannot honour activations=disk, threads=1. Leave them out"),
        (("offload.release_memory=true",), "offload.release_memory=true"),
        (("optimizer=lbfgs",), "optimizer._target_=torch.optim.LBFGS"),
        (("speedups.fused_optimizer=true",), "speedups.fused_optimizer=true"),
        (own("Sorting"), "MLX lacks the operator aten.sort"),
        (own("Branching"), "depends on the values in a tensor"),
        (own("Counting"), "assigns to calls as it runs"),
        (own("Gambling"), "draws from Python's or NumPy's generator"),
        (own("Reversing"), "a backward pass of its own, ReversalBackward"),
        (own("Tallying"), "keeps state outside its buffers"),
        (own("Pruned"), "has a hook on a gradient"),
        (own("MlxCounting"), "keeps state that mx.compile would freeze"),
        (own("MlxGambling"), "draws from Python's or NumPy's generator"),
        pytest.param((*own("MlxBranching"), "compile=true"), "Set compile=false", marks=slow),
        (own("MlxNoisy"), "each step would get the same ones"),
        ((*own("MlxNet"), "+model.freeze=true"), "Call load_weights and freeze"),
    ],
    ids=lambda value: value[-1][-20:] if isinstance(value, tuple) else "",
)
def test_what_cannot_be_done_is_unsupported(in_mlx, settings, words):
    result = in_mlx(*DIGITS, *settings).result
    assert (result.status, result.metrics.train_loss) == ("unsupported", None)
    assert words in result.reason


def test_a_name_that_torch_has_taken_gets_a_message(in_mlx):
    assert "attribute 'forward', as torch's modules do" in in_mlx(*DIGITS, *own("MlxMisnamed")).result.reason


@pytest.mark.mps
def test_a_step_that_macos_cancels_is_explained(in_mlx, monkeypatch):
    def cancel(*_):
        raise RuntimeError("[METAL] Command buffer execution failed: Impacting Interactivity (0000000e).")

    monkeypatch.setattr("runner.backends.mlx.backend.select", lambda _: None)
    monkeypatch.setattr("runner.backends.mlx.step.Step.__call__", cancel)
    result = in_mlx(*DIGITS, "device=mps").result
    assert result.status == "killed"
    assert "let the display sleep" in result.reason


def test_a_failed_allocation_is_out_of_memory(in_mlx, monkeypatch):
    def fail(*_):
        raise RuntimeError(
            "[metal::malloc] Attempting to allocate 99 bytes, more than the maximum buffer size."
        )

    monkeypatch.setattr("runner.backends.mlx.step.Step.__call__", fail)
    result = in_mlx(*DIGITS).result
    assert result.status == "oom"
    assert "Try batch=5 accumulation=2, activations=recompute, or" in result.reason


@pytest.mark.mps
def test_a_gpu_is_used_or_refused(train, in_mlx):
    found = in_mlx(*DIGITS, "device=mps")
    if mx.metal.is_available():
        assert mx.default_device() == mx.gpu
        assert_alike(found, train(*DIGITS))
    else:
        assert found.result.status == "unsupported"
        assert "MLX does not see it" in found.result.reason


def test_the_compiler_is_on_for_mlx_only():
    assert [spec_of(f"framework={name}").compile for name in ("torch", "mlx")] == [False, True]


def test_an_mlx_model_given_to_torch_names_the_framework(train):
    assert train(*own("MlxNet")).result.reason.endswith("returned an MLX model. Add framework=mlx.")
