"""Images of more than 8 bits keep every level, whichever way they come."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from runner.errors import TrialWarning
from tests.support.batches import epoch, load
from tests.support.custom import use
from tests.support.pictures import read, save, settings

pytestmark = pytest.mark.filterwarnings("ignore::runner.errors.TrialWarning")
LABELS = np.arange(20) // 10


def levels(bits, shape=(20, 16, 16)):
    return np.random.default_rng(0).integers(0, 2**bits, shape, dtype=np.uint16)


def save_colour_png(file, values):
    """Pillow cannot write colour of 16 bits."""

    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = struct.pack(">II5B", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + header) + chunk(b"IDAT" + rows) + chunk(b"IEND"))


def stored(tmp_path, kind, images):
    """Settings that read these images. The even ones are trained on, in order."""
    if kind == "npz":
        np.savez(tmp_path / "set.npz", x=images[::2], y=LABELS[::2], x_val=images[1::2], y_val=LABELS[1::2])
        return settings("npz", tmp_path / "set.npz")
    for number, image in enumerate(images):
        file = tmp_path / f"set/{('train', 'val')[number % 2]}/{LABELS[number]}/{number:02}.{kind}"
        (save_colour_png if image.ndim == 3 else save)(file, image)
    return *settings("folder", tmp_path / "set"), f"dataset.channels={3 if images.ndim == 4 else 1}"


def unnormalised(*overrides):
    return epoch(load(*overrides, "++dataset.mean=0", "++dataset.std=1", "shuffle=false").train)[0]


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
@pytest.mark.parametrize("kind", ["png", "tiff", "npz"])
def test_every_level_reaches_the_model(tmp_path, kind, bits):
    images = levels(bits)
    given = unnormalised(*stored(tmp_path, kind, images))
    assert np.array_equal((given[:, 0] * (2**bits - 1)).round(), images[::2])


@pytest.mark.parametrize("how", ["engine=fast", "engine=plain", "speedups.resident_data=false"])
def test_colour_keeps_its_low_byte(tmp_path, how):
    images = levels(12, (20, 16, 16, 3))
    given = unnormalised(*stored(tmp_path, "png", images), how, "workers=0")
    assert np.array_equal((given.permute(0, 2, 3, 1) * 4095).round(), images[::2])


def test_one_scale_serves_dark_and_bright_images_and_is_named(tmp_path):
    images = levels(8)
    images[1] *= 4
    with pytest.warns(TrialWarning, match="only 10 bits, so 1023 is taken as white"):
        given = unnormalised(*stored(tmp_path, "png", images))
    assert np.array_equal((given[:, 0] * 1023).round(), images[::2])


def test_a_float_tiff_is_not_rounded_to_bytes(tmp_path):
    images = (levels(16) / 65535).astype(np.float32)
    torch.testing.assert_close(
        unnormalised(*stored(tmp_path, "tiff", images))[:, 0], torch.tensor(images[::2])
    )


def deep_dataset(as_pil):
    pairs = list(zip(map(Image.fromarray, levels(10)) if as_pil else levels(10), LABELS, strict=True))
    return pairs[::2], pairs[1::2]


@pytest.mark.parametrize("as_pil", [False, True])
def test_a_users_dataset_keeps_its_levels(as_pil):
    given = unnormalised(*use("dataset", f"{__name__}.deep_dataset", f"as_pil={as_pil}"))
    assert np.array_equal((given[:, 0] * 1023).round(), levels(10)[::2])


def test_a_narrow_band_is_named_with_the_settings_that_spread_it(tmp_path):
    chosen = stored(tmp_path, "png", levels(6) + 30_000)
    with pytest.warns(TrialWarning, match="look almost flat") as caught:
        read("folder", tmp_path / "set", *chosen[3:])
    cure = [word for word in str(caught[-1].message).split() if word.startswith("dataset.")]
    given = epoch(load(*chosen, *cure).train)[0]
    assert (float(given.mean()), float(given.std())) == pytest.approx((0, 1), abs=0.02)


def test_dark_images_are_learned(tmp_path, train, device):
    """Their left or their top half is brighter, by less than one level of 8 bits."""
    images = levels(4) + 400
    images[:10, :, :8] += 200
    images[10:, :8] += 200
    trained = train(*stored(tmp_path, "png", images), "epochs=10", f"device={device}")
    assert trained.metrics.val_accuracy == 1
