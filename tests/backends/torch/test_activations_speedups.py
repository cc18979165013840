"""`activations=` under CUDA graphs and the compiler, held against the step that keeps them."""

from functools import partial

import pytest
import torch
from torch import nn
from torch._inductor import config as inductor
from torch.autograd.graph import saved_tensors_hooks

from runner.backends.torch.activations import CannotCompileError
from runner.devices.cuda_graphs import Graphs
from runner.errors import TrialWarning, UnsupportedError
from tests.support.habits import Habit, with_habit
from tests.support.stacks import (
    MODES,
    ON_DISK,
    assert_same,
    deep,
    managed,
    noisy_resnet,
    outcome,
    relative_gap,
)

HERE = (f"offload.dir={ON_DISK}", "offload.release_memory=false")
# BatchNorm, dropout, stochastic depth, accumulation, and a last step of 8 + 2 samples.
RESNET = (
    *("model=lenet", "model._target_=tests.support.stacks.noisy_resnet", "+model.momentum=0.1"),
    *("dataset.limit=58", "dataset.val_limit=8", "batch=8", "accumulation=2", "epochs=3", "clip=1"),
)
ON_CUDA = (*HERE, "device=cuda", "speedups.cudnn_benchmark=false")


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def _without_kernels(monkeypatch):
    """The compiler traces, and splits the passes, but runs torch's own kernels. So no bit may differ."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))


@pytest.fixture
def text(tmp_path):
    file = tmp_path / "text.txt"
    file.write_text("to be, or not to be, that is the question. " * 200)
    data = ("dataset=text", f"dataset.path={file}", "dataset.context=64", "dataset.val_limit=4")
    return (*data, "batch=8", "accumulation=2", "steps=6")


def language_model(name):
    if name == "gpt":
        return ("model=gpt", "model.layers=2", "model.dropout=0.1")
    pytest.importorskip("peft")
    target = (
        "model._target_=tests.support.adapted.Adapted",
        f"+model.family={name}",
        "+model.use_cache=false",
    )
    return (
        "model=gpt",
        *target,
        *(f"~model.{key}" for key in ("layers", "heads", "width", "dropout", "bias")),
    )


def assert_applied(trained, **speedups):
    applied = trained.result.applied
    assert trained.result.status == "ok", trained.result.reason
    assert {name: applied.speedups[name] for name in speedups} == speedups, applied.speedups_left_out
    assert not any("without compile" in sentence for sentence in trained.result.warnings)


# CUDA graphs


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_replayed_resnet_learns_the_same_bit_for_bit(train, precision):
    common = (*RESNET, *ON_CUDA, f"precision={precision}")
    kept = train(*common)
    for mode in ("recompute", "host"):
        trained = train(*common, f"activations={mode}")
        assert_applied(trained, cuda_graph=True)
        assert_same(trained.weights, kept.weights)
        assert trained.series("train", "loss") == kept.series("train", "loss")


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["gpt", "llama", "gpt2"])
def test_a_language_model_learns_the_same_bit_for_bit(train, text, name):
    common = (*language_model(name), *text, *ON_CUDA, "precision=bf16")
    kept = {graphs: train(*common, f"speedups.cuda_graph={graphs}") for graphs in (True, False)}
    for mode, graphs in (("recompute", True), ("host", True), ("disk", False), ("both", False)):
        trained = train(*common, f"activations={mode}")
        assert_applied(trained, cuda_graph=graphs)
        assert_same(trained.weights, kept[graphs].weights)
        assert trained.series("train", "loss") == kept[graphs].series("train", "loss")


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["updates_a_large_buffer", "writes_to_a_weights_data", "spectral_norm"])
def test_a_replayed_block_changes_its_own_tensors_once(train, kind):
    model = ("model=lenet", "model._target_=tests.support.habits.classifier", f"+model.kind={kind}")
    common = (*model, *ON_CUDA, "batch=20", "steps=5", "offload.blocks=Habit")
    trained = train(*common, "activations=recompute")
    assert_applied(trained, cuda_graph=True)
    assert_same(trained.weights, train(*common).weights)


@pytest.mark.cuda
def test_replayed_steps_hold_less_memory_and_count_their_bytes(train):
    model = (
        "model=lenet",
        "model._target_=tests.support.stacks.deep",
        "+model.depth=32",
        "dataset=synthetic",
    )
    common = (*model, *ON_CUDA, "dataset.limit=1280", "dataset.val_limit=8", "batch=256", "steps=5")
    kept, recomputed, moved = (
        train(*common, f"activations={mode}") for mode in ("keep", "recompute", "host")
    )
    for trained in (recomputed, moved):
        assert_applied(trained, cuda_graph=True)
        assert 3 * trained.metrics.peak_memory_bytes < kept.metrics.peak_memory_bytes
    # Each block saves its input and two tensors 16 times as wide.
    assert moved.metrics.spill_bytes == pytest.approx(5 * 32 * 256 * 3072 * 4 * (1 + 16 + 16), rel=0.02)


@pytest.mark.cuda
@pytest.mark.parametrize("setting", ["offload.optimizer_state=true", "+model.momentum=null"])
def test_host_goes_on_without_a_graph_where_it_must(train, setting):
    common = (*RESNET, *ON_CUDA, "+model.width=64", setting)
    trained = train(*common, "activations=host")
    assert_applied(trained, cuda_graph=False)
    assert trained.result.applied.optimizer_state_spilled == ("optimizer" in setting)
    assert relative_gap(trained.weights, train(*common).weights) < 1e-3


@pytest.mark.cuda
def test_an_earlier_trials_graph_is_not_collected_during_a_capture():
    total, failures = torch.zeros((), device="cuda"), []
    earlier = [Graphs(total.device, failures.append)]
    for _ in range(2):
        earlier[0].run("step", lambda _: total.add_(1), [])

    def work(_):
        if torch.cuda.is_current_stream_capturing():
            cycle = [earlier.pop()]
            cycle.append(cycle)
            del cycle
            assert [[] for _ in range(100_000)]  # Enough for the collector to run.
        total.add_(10)

    graphs = Graphs(total.device, failures.append)
    for _ in range(3):
        graphs.run("step", work, [])
    assert (failures, total.item()) == ([], 32)


# The compiler


@pytest.mark.usefixtures("_without_kernels")
@pytest.mark.parametrize("mode", MODES)
def test_traced_blocks_give_plain_pytorchs_gradients_and_statistics(mode):
    def only_traced(*_):
        assert torch.compiler.is_compiling()

    model, images = noisy_resnet(momentum=0.1), torch.randn(8, 3, 32, 32)
    plain = outcome(model, images)[0]
    for block in model[3]:
        block.branch[0].register_forward_hook(only_traced)
    ours, activations = outcome(model, images, mode, compiled=True)
    assert_same(ours, plain)
    assert mode == "recompute" or activations.spill.store.written_bytes > 0


@pytest.mark.usefixtures("_without_kernels")
def test_the_compiler_really_drops_the_activations():
    def saved_bytes(mode):
        model, sizes = deep(3), []
        activations = managed(model, mode)
        forward = activations.compile(lambda images: model(images), dynamic=False)
        with saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t), activations.saving():
            forward(torch.randn(8, 3, 32, 32))
        return sum(sizes)

    assert 10 * saved_bytes("recompute") < saved_bytes("keep")


@pytest.mark.usefixtures("_without_kernels")
@pytest.mark.parametrize("mode", ["recompute", "both"])
def test_a_block_that_cannot_be_traced_is_recomputed_as_without_the_compiler(mode):
    model, states = with_habit("has_its_own_generators"), torch.randn(600, 32)
    with pytest.warns(TrialWarning, match="recomputed without compile.*: 1"):
        ours, _ = outcome(model, states, mode, compiled=True, blocks=("Habit",))
    assert_same(ours, outcome(model, states)[0])


@pytest.mark.usefixtures("_without_kernels")
@pytest.mark.parametrize("mode", ["recompute", "both"])
@pytest.mark.parametrize(
    ("kind", "error", "message"),
    [
        ("overwrites_its_input", CannotCompileError, "overwrites its input"),
        ("writes_to_a_large_buffers_data", CannotCompileError, "block 0, which writes to its buffers"),
        ("averages_into_a_frozen_weight", UnsupportedError, "Block 0 writes to its weights.*compile=false"),
    ],
)
def test_what_the_compiler_would_recompute_wrongly_is_refused(mode, kind, error, message):
    with pytest.raises(error, match=message):
        outcome(nn.Sequential(Habit(kind)), torch.randn(600, 32), mode, compiled=True, blocks=("Habit",))


@pytest.mark.slow
@pytest.mark.usefixtures("_without_kernels")
@pytest.mark.parametrize(
    ("kind", "mode", "reason"),
    [("spectral_norm", "recompute", "writes to its buffers"), ("normalises", "both", "overwrote a tensor")],
)
def test_then_the_trial_learns_the_same_without_the_compiler(train, kind, mode, reason):
    model = ("model=lenet", "model._target_=tests.support.habits.classifier", f"+model.kind={kind}")
    common = (*model, *HERE, "batch=20", "steps=3", "offload.blocks=Habit")
    trained = train(*common, f"activations={mode}", "compile=true")
    assert reason in trained.result.applied.speedups_left_out["compile"]
    assert_same(trained.weights, train(*common).weights)


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["recompute", "host", "both"])
@pytest.mark.parametrize("name", ["resnet", "gpt", "llama", "gpt2"])
def test_compiled_kernels_learn_the_same(train, text, name, mode):
    """Fused kernels round otherwise. Other dropout masks would move the weights quite differently."""
    model = (*RESNET, "+model.depth=2") if name == "resnet" else (*language_model(name), *text)
    common = (*model, *ON_CUDA, "precision=bf16" if name in ("llama", "gpt2") else "precision=fp32")
    common += ("optimizer=sgd", "lr=0.05", "steps=6")
    start, plain = train(*common, "lr=1e-30").weights, train(*common).weights
    with inductor.patch(fallback_random=True):  # Its own generator draws other numbers than torch's.
        trained = train(*common, f"activations={mode}", "compile=true")
    assert_applied(trained, compile=True, cuda_graph=mode != "both")
    moved, expected = (
        torch.cat([(weights[key].double() - start[key].double()).flatten() for key in start])
        for weights in (trained.weights, plain)
    )
    assert (moved - expected).norm() < (0.02 if name in ("llama", "gpt2") else 1e-4) * expected.norm()


@pytest.mark.long
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_compilers_own_dropout_masks_are_those_of_keep(train, text, device):
    common = (*language_model("gpt"), *text, *HERE, f"device={device}", "optimizer=sgd", "compile=true")
    kept, recomputed = train(*common), train(*common, "activations=recompute")
    assert_applied(recomputed, compile=True, cuda_graph=device == "cuda")
    assert recomputed.series("train", "loss") == pytest.approx(kept.series("train", "loss"), rel=1e-5)
    assert relative_gap(recomputed.weights, kept.weights) < 1e-4


# transformers and peft


@pytest.mark.slow
@pytest.mark.parametrize("use_cache", [False, True], ids=["no cache", "cache"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_layers_get_plain_pytorchs_gradients(device, family, use_cache):
    pytest.importorskip("peft")
    from tests.support.adapted import Adapted

    model, tokens = Adapted(family, use_cache), torch.randint(64, (4, 64)).to(device)
    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {torch.float32}
    plain = outcome(model, tokens, dtype=torch.bfloat16)[0]
    for mode in (*MODES, *["host"] * (device == "cuda")):
        ours, activations = outcome(model, tokens, mode, torch.bfloat16)
        assert_same(ours, plain)
        if activations.recomputation:
            assert [name.rpartition(".")[2] for name in activations.recomputation.names] == ["0", "1"]
        assert mode == "recompute" or activations.spill.store.written_bytes > 0


@pytest.mark.long
@pytest.mark.usefixtures("_without_kernels")
@pytest.mark.parametrize("use_cache", [False, True], ids=["no cache", "cache"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_layers_are_traced_whole(family, use_cache):
    pytest.importorskip("peft")
    from tests.support.adapted import Adapted

    model, tokens = Adapted(family, use_cache, dtype="float32"), torch.randint(64, (4, 64))
    plain = outcome(model, tokens)[0]
    for mode in MODES:
        ours, activations = outcome(model, tokens, mode, compiled=True)
        assert relative_gap(ours, plain) < 1e-5
        assert mode == "disk" or not activations.recomputation.ran_eagerly
