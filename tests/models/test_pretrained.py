"""Pretrained weights and frozen layers, held against torchvision and timm. Downloads are from loopback."""

import hashlib
import re
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import torch
import torchvision
from torch.nn import functional
from torchvision.models import get_model, get_model_weights

from runner import devices
from runner.backends.torch.backend import TorchBackend
from runner.data import builtin
from runner.tools.doctor.probes import check_step
from tests.support import small, spec_of

NAME = "shufflenet_v2_x0_5"
FEW = ("dataset.limit=16", "dataset.val_limit=8", "batch=8")


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts weights on a server of our own, in the place of an architecture's default ones."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def put(name, weights):
        torch.save(weights, file := tmp_path / "weights")
        file = file.rename(tmp_path / f"{name}-{hashlib.sha256(file.read_bytes()).hexdigest()[:8]}.pth")
        url = f"http://127.0.0.1:{server.server_port}/{file.name}"
        monkeypatch.setattr(get_model_weights(name).DEFAULT.value, "url", url)
        return file

    yield put
    server.shutdown()
    server.server_close()


def trained_once(name, **options):
    torch.manual_seed(7)
    model = get_model(name, **options)
    model(torch.randn(2, 3, 64, 64))  # so that the statistics are not the first ones
    return model.state_dict()


def ready(*overrides):
    spec = spec_of(*small(*FEW, *overrides))
    return TorchBackend(spec, devices.select(spec))


@pytest.mark.slow
def test_a_frozen_backbone_keeps_its_weights_and_statistics(publish, train, device):
    weights = trained_once(NAME)
    file = publish(NAME, weights)
    tuning = (f"model={NAME}", "model.pretrained=true", "model.freeze=true", *FEW, f"device={device}")
    trained = train(*tuning, "epochs=2")
    assert [key for key in weights if not torch.equal(weights[key], trained.weights[key])] == [
        "fc.weight",
        "fc.bias",
    ]
    file.unlink()  # The second trial needs no server.
    assert not torch.equal(train(*tuning, "lr=0").weights["fc.bias"], trained.weights["fc.bias"])


@pytest.mark.parametrize("channels", [1, 3])
def test_inputs_are_normalised_as_the_weights_were_trained(publish, device, channels):
    publish(NAME, trained_once(NAME))
    with pytest.warns(match="trained on 224-pixel images"):
        loader = ready(
            f"model={NAME}",
            "model.pretrained=true",
            "dataset=synthetic",
            f"dataset.channels={channels}",
            f"device={device}",
        ).data.val
    pixels = builtin.synthetic(None, 32, 16, 8, channels, 10).val.pixels.expand(-1, 3, -1, -1)
    expected = get_model_weights(NAME).DEFAULT.transforms(crop_size=32, resize_size=32)(pixels)
    torch.testing.assert_close(
        loader.prepare(next(loader.batches(0)), torch.contiguous_format)[0].cpu(), expected
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["googlenet", "densenet121", "mnasnet0_5", "squeezenet1_1", "vit_b_32"])
def test_a_published_model_computes_what_torchvisions_does(publish, name):
    weights = get_model(name).state_dict()
    if name == "densenet121":  # Its published file has older names, and no counts of batches.
        weights = {
            re.sub(r"(denselayer\d+\.(?:norm|conv))([12])", r"\1.\2", key): value
            for key, value in weights.items()
            if not key.endswith("num_batches_tracked")
        }
    if name == "vit_b_32":
        weights["heads.head.weight"].normal_()
    publish(name, weights)
    chosen = (f"model={name}", "model.pretrained=true", "dataset=synthetic")
    ours = ready(*chosen, "dataset.classes=1000", "dataset.size=224", "engine=plain").model.eval()
    images = torch.randn(1, 3, 224, 224)
    torch.testing.assert_close(
        ours(images), get_model(name, weights="DEFAULT").eval()(images), rtol=1e-4, atol=0
    )
    assert ready(*chosen, "dataset.size=64", "model.freeze=true").model(images[..., :64, :64]).shape == (
        1,
        10,
    )


def test_a_failed_download_says_what_to_do_and_leaves_nothing(publish, train, tmp_path):
    file = publish(NAME, {})
    file.write_bytes(b"another file")
    assert "checksum" in train(f"model={NAME}", "model.pretrained=true").result.reason
    file.unlink()
    reason = train(f"model={NAME}", "model.pretrained=true").result.reason
    assert re.search(rf"{file.name}: HTTP Error 404.*Put that file in {tmp_path}", reason)
    assert not list(tmp_path.glob("torch/hub/checkpoints/*"))
    assert "Choose from IMAGENET1K_V1" in train(f"model={NAME}", "model.pretrained=v9").result.reason


@pytest.mark.parametrize("form", ["plain", "checkpoint", "safetensors"])
def test_a_trial_goes_on_from_a_file(train, tmp_path, form):
    first = train("model=lenet")
    file = first.folder.checkpoint_file
    if form == "checkpoint":
        wrapped = {f"module.{key}": value for key, value in first.weights.items()}
        torch.save({"epoch": 1, "state_dict": wrapped}, file := tmp_path / "last.ckpt")
    elif form == "safetensors":
        pytest.importorskip("safetensors.torch").save_file(first.weights, file := tmp_path / "w.safetensors")
    assert (
        train("model=lenet", f"model.pretrained={file}", "lr=0", "seed=1").metrics.val_loss
        == first.metrics.val_loss
    )
    partly = train("model=lenet", f"model.pretrained={file}", "model.freeze=['0','3']").weights
    assert [key for key in partly if torch.equal(partly[key], first.weights[key])] == [
        "0.weight",
        "0.bias",
        "3.weight",
        "3.bias",
    ]


def test_colour_weights_fit_grey_images(tmp_path):
    weights = trained_once(NAME)
    torch.save(weights, tmp_path / "w.pt")
    model = ready(
        f"model={NAME}", f"model.pretrained={tmp_path / 'w.pt'}", "dataset=synthetic", "dataset.channels=1"
    ).model
    grey = torch.randn(1, 1, 8, 8)
    expected = functional.conv2d(grey.expand(-1, 3, -1, -1), weights["conv1.0.weight"], stride=2, padding=1)
    torch.testing.assert_close(model.conv1[0](grey), expected)


def test_files_that_do_not_fit_are_explained(train, tmp_path):
    def reason(content, *overrides):
        torch.save(content, tmp_path / "w.pt")
        return train(f"model.pretrained={tmp_path / 'w.pt'}", *overrides).result.reason

    weights = train().weights
    assert "could run code" in reason(torchvision.ops.MLP(2, [2]))
    assert "holds no state_dict" in reason([1, 2])
    assert "1.weight is (256, 3072) there and (8, 3072) here" in reason(weights, "model.hidden=[8,128]")
    assert "it lacks 1.weight, 1.bias" in reason({"other": torch.ones(1)})
    assert "no layer 'body'" in reason(weights, "model.freeze=body")
    assert "no published weights" in train("model.pretrained=true").result.reason
    torch.save(weights | {"aux.weight": torch.ones(1)}, tmp_path / "w.pt")
    assert any(
        "aux.weight" in warning for warning in train(f"model.pretrained={tmp_path / 'w.pt'}").result.warnings
    )


@pytest.mark.filterwarnings("ignore")
def test_a_frozen_model_can_be_verified(device):
    check = check_step(
        spec_of(*small(*FEW, "model=cifar_resnet", "model.depth=8", "model.freeze=true", f"device={device}"))
    )
    assert check.passed, check.verdict


@pytest.mark.slow
def test_timms_models_follow_the_dataset(train):
    pytest.importorskip("timm")
    trained = train("model=timm", "model.architecture=test_vit", *FEW)
    assert trained.weights["head.weight"].shape[0] == 10
    assert "Did you mean 'resnet18'?" in train("model=timm", "model.architecture=resnte18").result.reason


@pytest.mark.long
def test_timms_real_weights_make_a_good_frozen_backbone(train):
    timm = pytest.importorskip("timm")
    try:
        real = timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict()
    except Exception as error:
        pytest.skip(f"needs the network: {error}")
    tuning = (
        "model=timm",
        "model.architecture=resnet18.a1_in1k",
        "model.pretrained=true",
        "model.freeze=true",
    )
    trained = train(*tuning, "dataset.size=64", "dataset.limit=500", "epochs=3", "lr=0.01")
    assert all(torch.equal(real[key], trained.weights[key]) for key in real if not key.startswith("fc."))
    assert trained.metrics.val_accuracy > 0.7
