"""The order of samples and their transforms, held against torchvision."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms.v2 import functional as vision

from runner.training import devices
from runner.training.data.order import Order
from runner.training.data.transforms import BatchTransform, SampleTransform
from tests.support import spec_of


@given(st.integers(1, 300), st.integers(1, 70), st.integers(1, 6), st.integers(0, 2**63 - 1))
def test_an_epoch_visits_each_sample_once(samples, batch, accumulation, seed):
    order = Order(samples, samples, batch, accumulation, seed, shuffle=True)
    assert sorted(order.rows(3)[:, 0].tolist()) == list(range(samples))
    passes = [size for step in range(order.steps) for size in order.sizes(step)]
    assert passes == [len(chunk) for chunk in torch.arange(samples).split(batch)]
    assert all(len(order.sizes(step)) == accumulation for step in range(order.steps - 1))


@pytest.mark.parametrize(
    ("augment", "shifts", "flips"),
    [("crop", range(9), [0]), ("flip", [4], [0, 1]), ("crop_flip", range(9), [0, 1])],
)
def test_augmentation_draws_its_whole_range_anew_each_epoch(augment, shifts, flips):
    order = Order(500, 500, 50, augment=augment)
    _, tops, lefts, flipped = (sorted(set(column.tolist())) for column in order.rows(0).T)
    assert (tops, lefts, flipped) == (list(shifts), list(shifts), flips)
    assert not torch.equal(order.rows(0), order.rows(1))


@pytest.mark.parametrize("size", [28, 63, 16])
def test_transforms_are_torchvisions(device, size):
    pixels = torch.randint(
        256, (20, 3, 28, 28), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    rows = Order(20, 20, 20, augment="crop_flip").rows(0)
    mean, std = torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.2, 0.3, 0.25])
    expected = []
    for image, (_, top, left, flip) in zip(pixels, rows.tolist(), strict=True):
        image = vision.crop(vision.pad(vision.resize(image / 255, [size, size]), [4]), top, left, size, size)
        expected.append(vision.normalize(vision.hflip(image) if flip else image, mean.tolist(), std.tolist()))

    one = SampleTransform(size, mean.view(3, 1, 1), std.view(3, 1, 1))
    chosen = devices.select(spec_of(f"device={device}"))
    batch = BatchTransform(one, chosen)(pixels.to(device), rows.to(device), torch.contiguous_format)
    torch.testing.assert_close(batch.cpu(), torch.stack(expected), atol=1e-4, rtol=0)
    torch.testing.assert_close(list(map(one, pixels, rows.tolist())), expected, atol=1e-4, rtol=0)
