import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms

import runner
from runner import RequestError
from runner.models.cifar_resnet import cifar_resnet


def plain_probabilities(trained, files):
    """torchvision's pipeline, and the weights loaded by hand."""
    pipeline = transforms.Compose(
        [
            lambda file: ImageOps.fit(Image.open(file), (16, 16), Image.Resampling.BILINEAR),
            transforms.CenterCrop(12),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    model = cifar_resnet(in_channels=3, num_classes=3, depth=8)
    model.load_state_dict(trained.weights)
    with torch.no_grad():
        return model.eval()(torch.stack(list(map(pipeline, files)))).softmax(1)


def test_a_moved_trial_predicts_as_plain_pytorch_does(pets, tmp_path, device):
    moved = shutil.copytree(pets.folder.path, tmp_path / "any name")
    files = sorted(pets.val.glob("*/*.png"))
    found = runner.load(moved, device=device).predict(pets.val)
    expected = plain_probabilities(pets, files)
    assert list(found) == ["input", "prediction", "probability"]
    assert list(found.input) == list(map(str, files))
    assert list(found.prediction) == [("=owl", "cat", "dog")[n] for n in expected.argmax(1)]
    np.testing.assert_allclose(found.probability, expected.amax(1), atol=1e-5)


def test_an_image_gives_one_answer_in_any_form_and_any_batch(pets):
    model, files = runner.load(pets.folder.path), sorted(pets.val.glob("*/*.png"))
    expected = model.predict(files).probability[4]
    image = Image.open(files[4])
    array, tensor = np.array(image), transforms.ToTensor()(image)
    for given in (files[4], str(files[4]), image, array, tensor, array.tolist(), [image], array[None]):
        (found,) = model.predict(given).probability
        assert found == pytest.approx(expected, abs=1e-6)
    assert model.predict(iter([array, image, files[0]])).input.tolist() == [0, 1, str(files[0])]
    assert not model.module.training


def test_an_unreadable_image_is_named(pets, tmp_path):
    model, folder = runner.load(pets.folder.path), shutil.copytree(pets.val / "cat", tmp_path / "new")
    (folder / "notes.txt").write_text("not an image")
    with pytest.warns(match="not images: .*notes.txt"):
        assert len(model.predict(folder)) == 3
    (folder / "1.png").write_bytes((folder / "1.png").read_bytes()[:80])
    with pytest.raises(RequestError, match=r"Cannot read .*1\.png"):
        model.predict(folder)
    with pytest.warns(match=r"cannot be read: .*1\.png"):
        assert len(model.predict(folder, skip_unreadable=True)) == 2


def test_an_image_that_is_normalised_already_is_refused(pets):
    with pytest.raises(RequestError, match=r"input 0: .*before any normalisation"):
        runner.load(pets.folder.path).predict(torch.linspace(-2, 2, 432).view(3, 12, 12))
