import pytest
import torch
import torchvision

from runner.config.zoo import CLASSIFIERS
from runner.errors import RequestError
from runner.spec import factories
from tests.support import spec_of

GREY = (
    "dataset=synthetic",
    "dataset.channels=1",
    "dataset.classes=7",
    "dataset.limit=4",
    "dataset.val_limit=2",
)


def test_the_list_is_torchvisions():
    assert sorted(CLASSIFIERS) == torchvision.models.list_models(torchvision.models)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *[(name, 32) for name in ("mlp", "simplecnn", "lenet", "resnet18", "mobilenet_v2")],
        ("alexnet", 63),
        *[
            pytest.param(name, 32, marks=pytest.mark.slow)
            for name in ("vgg16", "resnet50", "efficientnet_b0")
        ],
    ],
)
def test_a_model_follows_the_dataset(train, name, size):
    trained = train(f"model={name}", *GREY, "optimizer=sgd", "optimizer.momentum=0", "lr=1e-4")
    assert trained.result.applied.input_shape == (1, size, size)
    assert trained.result.config["dataset"]["size"] == size
    assert list(trained.weights.values())[-1].shape == (7,)


def test_the_weights_load_into_torchvisions_own_model(train):
    weights = train("model=resnet18", "dataset.limit=8", "dataset.val_limit=2").weights
    model = torchvision.models.resnet18(num_classes=10)
    model.load_state_dict(weights)
    assert model.bn1.num_batches_tracked == 1


def test_small_images_are_enlarged_to_the_least_size(train):
    digits = train("model=lenet", "+model.size_multiple=20")
    assert digits.result.applied.input_shape == (3, 40, 40)


def test_published_parameter_counts(train):
    assert train("model=simplecnn", "steps=1").result.applied.parameters == 545_098
    assert train("model=lenet", *GREY, "dataset.classes=10").result.applied.parameters == 61_706


def test_an_argument_that_the_factory_lacks_is_named(train):
    assert "unexpected keyword argument 'width'" in train("+model.width=3").result.reason
    assert "Cannot load 'nowhere.net'" in train("model._target_=nowhere.net").result.reason


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CLASSIFIERS, "lenet", "simplecnn"])
def test_every_model_takes_its_least_size_and_no_less(name):
    spec = spec_of(f"model={name}").model
    size = spec.least_size(1)
    if name.startswith("regnet") and not name.endswith("400mf"):
        pytest.skip("cannot be built without its weights; the small ones stand for the family")

    def logits(side):
        with torch.device("cpu" if name.startswith("regnet") else "meta"):
            model = factories.build(spec, in_channels=1, num_classes=7, image_size=side).eval()
            return model(torch.zeros(2, 1, side, side))

    assert logits(size).shape == (2, 7)
    if size > 1:
        with pytest.raises((RuntimeError, AssertionError, ValueError, RequestError)):
            logits(size - max(1, spec.size_multiple // 2))
