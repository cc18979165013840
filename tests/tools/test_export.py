"""Exported programs, trained in ExecuTorch's real runtime beside plain PyTorch."""

import importlib.util
import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn import functional
from torchvision.models import resnet18

from runner.cli.main import main
from runner.models import gpt, small
from runner.tools.export import operators
from runner.tools.export.job import export_program
from tests.support import ROOT, command, exportable, require, spec_of, stored_results, sweep_folder
from tests.support import small as small_trial

runtime = pytest.mark.usefixtures("_executorch")
slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore")  # ExecuTorch warns of each preview feature.


def own(name):
    return ("model=lenet", f"model._target_=tests.support.exportable.{name}")


@pytest.fixture
def _executorch():
    require(importlib.util.find_spec("executorch"), "the `export` extra")


@pytest.fixture
def export(tmp_path):
    def export(*overrides, name="model.pte"):
        batch = [] if any(each.startswith("batch=") for each in overrides) else ["batch=4"]
        return export_program(spec_of(*batch, *overrides), None, tmp_path / name), tmp_path / name

    return export


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 400)
    return ("model=gpt", "dataset=text", f"dataset.path={tmp_path / 'text.txt'}")


def seeded(factory, *arguments, **options):
    torch.manual_seed(0)
    return factory(*arguments, **options)


def images(steps, batch=4, side=32):
    generator = torch.Generator().manual_seed(1)
    return [
        (
            torch.randn(batch, 3, side, side, generator=generator),
            torch.randint(10, [batch], generator=generator),
        )
        for _ in range(steps)
    ]


def train_as_an_app(file, batches, lr=0.01):
    """Each step's outputs, and the last weights. Nothing of runner's takes part."""
    from executorch.extension import training

    module, optimizer, outputs = training._load_for_executorch_for_training(str(file)), None, []
    for batch in batches:
        outputs.append(module.forward_backward("forward", batch))
        optimizer = optimizer or training.get_sgd_optimizer(module.named_parameters(), lr, 0.9)
        optimizer.step(module.named_gradients())
    return outputs, {name: weight.clone() for name, weight in module.named_parameters().items()}


def assert_trains_like(model, file, batches, lr=0.01, tolerance=1e-5):
    outputs, weights = train_as_an_app(file, batches, lr)
    optimizer = torch.optim.SGD(model.parameters(), lr, 0.9)
    for (inputs, targets), (found, predictions, *_) in zip(batches, outputs, strict=True):
        optimizer.zero_grad()
        logits = model(inputs)
        loss = functional.cross_entropy(logits.flatten(0, -2), targets.flatten())
        loss.backward()
        optimizer.step()
        assert found.item() == pytest.approx(loss.item(), abs=tolerance)
        assert torch.equal(predictions, logits.argmax(-1))
    expected = {name: weight for name, weight in model.named_parameters() if weight.grad is not None}
    torch.testing.assert_close(weights, expected, atol=tolerance, rtol=0)
    return outputs


@slow
@runtime
def test_simplecnn_trains_as_in_pytorch(export):
    record, file = export("model=simplecnn", "dataset.size=8")
    assert record.status == "ok", record.reason
    model = seeded(small.simplecnn, 3, 10, 8)
    assert_trains_like(model, file, images(5, side=8))
    assert record.trained_bytes == sum(weight.nbytes for weight in model.parameters())
    assert record.planned_bytes > 2 * record.trained_bytes  # the weights and their gradients
    assert record.check.losses == pytest.approx(record.check.torch_losses, abs=1e-5)


@slow
@runtime
@pytest.mark.parametrize(
    ("settings", "factory"),
    [
        pytest.param((*own("residual"), "offload.blocks=BasicBlock"), exportable.residual, id="one block"),
        pytest.param(("model=resnet18",), resnet18, id="resnet18", marks=pytest.mark.long),
    ],
)
def test_a_resnet_trains_with_live_batch_norm(export, settings, factory):
    record, file = export(*settings, "batch=8", "activations=recompute")
    assert record.status == "ok", record.reason
    assert record.recomputed_blocks
    model = seeded(factory, num_classes=10)
    outputs = assert_trains_like(model, file, images(2, batch=8), lr=1e-4, tolerance=1e-3)
    buffers = dict(zip([slot.name for slot in record.outputs[2:]], outputs[-1][2:], strict=True))
    torch.testing.assert_close(buffers, dict(model.named_buffers()), atol=1e-3, rtol=1e-3)


@slow
@runtime
@pytest.mark.parametrize(("layers", "saving"), [(2, 1.3), pytest.param(6, 3, marks=pytest.mark.long)])
@pytest.mark.long
def test_a_gpt_that_recomputes_plans_less_memory(export, text, layers, saving):
    shape = (*text, f"model.layers={layers}", "model.width=32", "dataset.context=32", "batch=32")
    kept, _ = export(*shape, name="kept.pte")
    recomputed, file = export(*shape, "activations=recompute")
    assert (kept.status, recomputed.status) == ("ok", "ok"), (kept.reason, recomputed.reason)
    assert kept.planned_bytes >= saving * recomputed.planned_bytes
    assert recomputed.check.losses == kept.check.losses
    assert recomputed.recomputed_blocks == [f"blocks.{number}" for number in range(layers)]
    classes = len(kept.classes)
    tokens = torch.randint(classes, (3, 2, 32, 32), generator=torch.Generator().manual_seed(1))
    assert_trains_like(
        seeded(gpt.GPT, classes, 32, layers, 4, 32, 0.0, False), file, [tuple(t) for t in tokens]
    )


@slow
@runtime
@pytest.mark.parametrize("name", ["recurrent", "reordered"])
def test_other_shapes_of_model_train_as_in_pytorch(export, name):
    record, file = export(*own(name))
    assert record.status == "ok", record.reason
    assert_trains_like(seeded(getattr(exportable, name), 10), file, images(3))


@slow
@runtime
@pytest.mark.long
def test_a_home_made_conv_net_is_checked_with_the_dropout_that_it_drew(export):
    record, file = export(*own("ConvNet"), "activations=recompute", "offload.blocks=[stem,twice,drop]")
    assert record.status == "ok", record.reason
    outputs, weights = train_as_an_app(file, images(30))
    assert "spare.weight" not in weights
    assert record.outputs[-1].name == "draw 0"
    masks = torch.stack([step[-1] for step in outputs])
    assert masks.float().mean().item() == pytest.approx(0.75, abs=0.08)  # six standard errors
    assert not torch.equal(masks[0], masks[1])


@slow
@runtime
def test_noise_of_any_kind_is_checked(export):
    record, _ = export(*own("noisy"))
    assert record.status == "ok", record.reason
    assert [slot.dtype for slot in record.outputs[2:]] == ["float32"] * 3 + ["bool"] * 2


@slow
@runtime
def test_frozen_layers_are_constants(export):
    record, file = export("model=mlp", "model.freeze=true")
    assert record.status == "ok", record.reason
    model = seeded(small.mlp, 3 * 32 * 32, 10)
    model[:-1].requires_grad_(False)
    assert_trains_like(model, file, images(3))
    assert record.trained_bytes == sum(weight.nbytes for weight in model[-1].parameters())


@slow
@runtime
def test_the_runtimes_own_max_pool_gradient_is_caught(export, monkeypatch):
    table = operators.decompositions()
    del table[torch.ops.aten.max_pool2d_with_indices_backward.default]
    monkeypatch.setattr(operators, "decompositions", lambda: table)
    record, file = export("model=simplecnn", "dataset.size=8")
    assert record.status == "mismatch"
    assert "the gradient of 3." in record.reason
    assert not file.exists()


@slow
@runtime
def test_a_gradient_that_is_one_percent_off_is_caught(export, monkeypatch):
    right = operators._max_pool_backward
    monkeypatch.setattr(operators, "_max_pool_backward", lambda *arguments: right(*arguments) * 1.01)
    record, _ = export("model=simplecnn", "dataset.size=8")
    assert record.status == "mismatch"
    assert "the gradient of 3.bias is off by 0.01" in record.reason


@slow
@runtime
@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("sorting", "unsupported", "no kernel for aten::sort"),
        ("branching", "unsupported", "aten::item is in the way (tests/support/exportable.py, line"),
        ("through_numpy", "unsupported", ".numpy()"),
        ("volume", "unsupported", "cannot run aten::convolution"),
        ("counting", "mismatch", "In step 1, the loss is off"),
    ],
)
def test_what_is_in_the_way_is_named(export, monkeypatch, name, status, words):
    monkeypatch.chdir(ROOT)
    record, file = export(*own(name))
    assert record.status == status
    assert words in record.reason
    assert not file.exists()


@slow
@runtime
def test_the_command_holds_the_memory_limit(tmp_path, jobs_here, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["export", "model=mlp", "batch=4,512", "memory_limit=12MB"]) == 0
    stdout, stderr = capsys.readouterr()
    assert "more than memory_limit=12MB. Try batch=256, activations=recompute" in stderr
    assert "within memory_limit=12MB" in stdout
    (file,) = tmp_path.glob("outputs/exports/*.pte")
    record = json.loads(file.with_suffix(".pte.json").read_text())
    assert record["planned_bytes"] <= 12e6
    assert record["inputs"][0] == {"name": "inputs", "shape": [4, 3, 32, 32], "dtype": "float32"}
    assert_trains_like(seeded(small.mlp, 3 * 32 * 32, 10), file, images(3))


@slow
@runtime
@pytest.mark.parametrize(("free", "status"), [(1000, "oom"), (10**12, "ok")])
def test_a_program_is_checked_only_if_it_fits_in_free_memory(export, monkeypatch, free, status):
    monkeypatch.setattr(
        "runner.tools.export.job.machine", SimpleNamespace(likely_available_memory=lambda: free)
    )
    record, file = export("model=mlp", "model.hidden=[8]", "dataset.size=8")
    assert (record.status, file.exists()) == (status, status == "ok"), record.reason


@slow
@runtime
def test_a_finished_trial_is_exported_with_its_weights_and_statistics(tmp_path):
    assert command(tmp_path, *small_trial(*own("repeated"), "lr=0.01,0.02")).returncode == 0
    assert [result["status"] for result in stored_results(tmp_path)] == ["ok", "ok"]
    sweep = sweep_folder(tmp_path)
    for name, words in [(sweep.name, "has several trials"), (f"{sweep.name}/2", "is not a finished trial")]:
        done = command(tmp_path, "export", name)
        assert done.returncode == 2
        assert f"{words}. Name one: {sweep.name}/0, {sweep.name}/1." in done.stderr

    done = command(tmp_path, "export", f"{sweep.name}/1", "batch=4", "--output", "app/[v1].pte")
    assert done.returncode == 0, done.stderr
    model = exportable.repeated(10)
    model.load_state_dict(torch.load(sweep / "1/checkpoint.pt"))
    outputs = assert_trains_like(model, tmp_path / "app/[v1].pte", images(3))
    torch.testing.assert_close(outputs[-1][2:], list(model.buffers()))


def arrays(folder, classes):
    random = np.random.default_rng(0)
    np.savez(folder / "data.npz", x=random.normal(size=(40, 5)), y=np.resize(classes, 40))
    return "dataset=npz", f"dataset.path={folder / 'data.npz'}", f"data_dir={folder}", "batch=4"


@slow
@runtime
@pytest.mark.parametrize(
    ("classes", "hidden", "words"),
    [("abcd", 8, "now has a, b, c, d"), ("abd", 8, "now has a, b, d"), ("abc", 9, "no longer fit")],
)
def test_a_trial_is_not_exported_with_other_classes_or_layers(train, tmp_path, classes, hidden, words):
    weights = train(*arrays(tmp_path, list("abc")), "model.hidden=8").folder.checkpoint_file
    spec = spec_of(*small_trial(*arrays(tmp_path, list(classes)), f"model.hidden={hidden}"))
    export = export_program(spec, str(weights), tmp_path / "a.pte")
    assert (export.status, (tmp_path / "a.pte").exists()) == ("error", False)
    assert words in export.reason


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["activations=disk"], "autograd's hooks"),
        (["activations=both"], "Use activations=recompute"),
        (["precision=bf16"], "Use precision=fp32"),
        (["device=mps"], "CPU only"),
        (["framework=keras"], "Use framework=torch"),
        (["batch=2,4", "-o", "a.pte"], "make 2 programs"),
        (["-o", "model.bin"], "ends in .pte"),
        (["nowhere/0"], "There is no sweep 'nowhere'"),
        (["nowhere", "model=mlp"], "model cannot be changed"),
    ],
)
def test_a_wrong_request_is_refused_before_anything_runs(
    tmp_path, jobs_here, monkeypatch, capsys, arguments, words
):
    monkeypatch.chdir(tmp_path)
    assert main(["export", *arguments]) == 2
    assert words in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_without_the_extra_it_says_what_to_install(tmp_path):
    script = "import sys; sys.modules['executorch'] = None; from runner.cli.main import main; "
    script += "status = main(['export']); assert 'torch' not in sys.modules; sys.exit(status)"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2
    assert "pip install executorch==1.5.1" in done.stderr


sides, small_numbers = st.integers(3, 9), st.integers(1, 3)


@given(
    shape=st.tuples(sides, sides),
    kernel=st.tuples(small_numbers, small_numbers),
    stride=st.none() | st.tuples(small_numbers, small_numbers),
    padded=st.booleans(),
    ceil_mode=st.booleans(),
    count_pad=st.booleans(),
    divisor=st.none() | small_numbers,
)
def test_our_pooling_gradients_are_torchs(shape, kernel, stride, padded, ceil_mode, count_pad, divisor):
    assume(not padded or min(kernel) > 1)
    generator = torch.Generator().manual_seed(0)
    maps, padding = torch.randn(2, 2, *shape, generator=generator, requires_grad=True), [int(padded)] * 2
    largest, winners = functional.max_pool2d(maps, kernel, stride, padding, 1, ceil_mode, True)
    options = (kernel, stride or [], padding, ceil_mode, count_pad, divisor)
    for pooled, ours, rest in [
        (largest, operators._max_pool_backward, [winners]),
        (functional.avg_pool2d(maps, *options), operators._average_pool_backward, options),
        (functional.adaptive_avg_pool2d(maps, kernel), operators._adaptive_pool_backward, []),
    ]:
        gradient = torch.randn(pooled.shape, generator=generator)
        torch.testing.assert_close(
            ours(gradient, maps, *rest), torch.autograd.grad(pooled, maps, gradient)[0]
        )
