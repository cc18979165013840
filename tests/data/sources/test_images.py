"""dataset=folder: odd files give what clean ones do, held against PIL and torchvision."""

import os
import struct
import zlib

import numpy as np
import pytest
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import v2

from runner.cli.main import main
from runner.data.sources import image_file
from runner.data.sources.bit_depth import BitDepth
from runner.data.sources.labelled import split_rows
from runner.errors import RequestError, TrialWarning
from runner.spec.components import DatasetSpec
from tests.support.pictures import contents, make_folder, noise, read, save, settings

# Flat quarters, which lossy formats keep.
CLEAN = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [255, 255, 255]]], np.uint8)
CLEAN = CLEAN.repeat(16, 0).repeat(16, 1)


def decoded(file, size=32, fit="crop"):
    return image_file.read_image(file, size, 3, fit, BitDepth()).transpose(1, 2, 0).astype(int)


def test_a_folder_reads_as_torchvision_reads_it(tmp_path):
    for number, shape in enumerate([(20, 20), (20, 40), (60, 20), (5, 5), (30, 18), (10, 10)] * 2):
        save(tmp_path / "set" / ["b", "10", "2"][number % 3] / f"{number}.png", noise(number, (*shape, 3)))
    ours = read("folder", tmp_path / "set", "dataset.size=12")
    fit = v2.Compose([v2.Resize(12), v2.CenterCrop(12), v2.PILToTensor()])
    theirs = torchvision.datasets.ImageFolder(tmp_path / "set", fit)
    assert (ours.classes, ours.labels.tolist()) == (theirs.classes, theirs.targets)
    expected = np.stack([image for image, _ in theirs]).astype(int)
    assert np.abs(ours.samples.read(range(12)) - expected).max() <= 1


@pytest.mark.parametrize(("tag", "turns"), [(3, 2), (6, 1), (8, 3)])
@pytest.mark.parametrize("ending", ["png", "JPG", "webp", "tiff"])
def test_a_phone_photo_is_turned_upright(tmp_path, tag, turns, ending):
    exif = Image.Exif()
    exif[0x0112] = tag
    options = {"JPG": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}.get(ending, {})
    file = save(tmp_path / f"photo.{ending}", np.rot90(CLEAN, turns), exif=exif, **options)
    assert np.abs(decoded(file) - CLEAN).max() <= 2


@pytest.mark.parametrize("ending", ["png", "tiff", "pgm"])
def test_grey_of_8_and_16_bits(tmp_path, ending):
    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16)
    for values in (ramp, ramp.astype(np.uint16) * 257):
        assert (decoded(save(tmp_path / f"ramp.{ending}", values), 16) == ramp[..., None]).all()


def test_cmyk_palette_and_transparency(tmp_path):
    image, white = Image.fromarray(CLEAN), (CLEAN == 255).all(-1)
    clear = np.dstack([CLEAN, np.full((32, 32), 255, np.uint8)])
    clear[white] = 0
    palette = Image.fromarray(clear[..., :3]).quantize(4)
    for file in (
        save(tmp_path / "cmyk.jpg", image.convert("CMYK"), quality=100),
        save(tmp_path / "palette.png", image.quantize(4)),
        save(tmp_path / "alpha.png", clear),
        save(tmp_path / "clear.gif", palette, transparency=palette.getpixel((31, 31))),
        save(tmp_path / "png_in_disguise.jpg", image, format="PNG"),
    ):
        assert np.abs(decoded(file) - CLEAN).max() <= 2, file.name


def test_other_ways_to_make_an_image_square(tmp_path):
    file = save(tmp_path / "wide.png", CLEAN[:16])
    assert (decoded(file, fit="pad") == np.pad(CLEAN[:16], [(8, 8), (0, 0), (0, 0)])).all()
    assert (decoded(file, fit="stretch") == CLEAN[:16].repeat(2, 0)).all()


@pytest.mark.parametrize("name", ["photo.HEIC", "heic.png"])
def test_heic_with_its_extra(tmp_path, name):
    heif = pytest.importorskip("pillow_heif")
    heif.from_pillow(Image.fromarray(CLEAN)).save(tmp_path / name, quality=-1, chroma=444)
    assert np.abs(decoded(tmp_path / name) - CLEAN).max() <= 3


def test_heic_without_its_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(image_file, "formats", lambda: ("JPEG", "PNG"))
    (make_folder(tmp_path / "set") / "cat/photo.HEIC").write_bytes(b"\0\0\0\x18ftypheic" + bytes(40))
    with pytest.raises(RequestError, match=r"cat/photo\.HEIC: it is HEIC.*pip install pillow-heif"):
        read("folder", tmp_path / "set")


@pytest.mark.filterwarnings("error")
def test_litter_endings_and_nesting_change_nothing(tmp_path):
    clean, messy = make_folder(tmp_path / "clean"), make_folder(tmp_path / "messy", ending="PNG")
    for name in (".DS_Store", "cat/._0.PNG", "__MACOSX/cat/._1.PNG", "dog/Thumbs.db"):
        (messy / name).parent.mkdir(parents=True, exist_ok=True)
        (messy / name).write_bytes(b"\0\5\x16\7")
    for folder in (".ipynb_checkpoints", "cat/.ipynb_checkpoints"):
        save(messy / folder / "0-checkpoint.png", noise(0))
    (messy / "dog/more").mkdir()
    (messy / "dog/4.PNG").rename(messy / "dog/more/no_ending")
    (messy / "dog/more/circle").symlink_to(messy / "dog")
    assert contents(read("folder", messy)) == contents(read("folder", clean))


@pytest.mark.parametrize("name", ["val", "valid", "Validation", "test"])
def test_a_class_missing_from_the_validation_set_shifts_no_label(tmp_path, name):
    make_folder(tmp_path / "set/train", 2, ("ant", "caf\u00e9", "dog"))
    make_folder(tmp_path / "set" / name, 1, ("cafe\u0301", "dog"))
    data = read("folder", tmp_path / "set")
    assert {part: data.labels[rows].tolist() for part, rows in data.parts.items()} == {
        "train": [0, 0, 1, 1, 2, 2],
        "val": [1, 2],
    }


def test_a_test_set_beside_a_validation_set_is_scored_at_the_end(tmp_path, train, device):
    for part, count in (("train", 12), ("val", 3), ("test", 2)):
        make_folder(tmp_path / "set" / part, count)
    trained = train(*settings("folder", tmp_path / "set"), f"device={device}", "epochs=5")
    assert (trained.metrics.train_samples, trained.metrics.val_samples) == (24, 6)
    assert (trained.metrics.val_accuracy, trained.metrics.test_accuracy) == (1, 1)


def test_pictures_of_trains_are_a_class(tmp_path):
    assert read("folder", make_folder(tmp_path / "set", 2, ("car", "train"))).classes == ["car", "train"]


def test_what_is_left_out_is_named(tmp_path):
    root = make_folder(tmp_path / "set")
    save(root / "loose.png", noise(0))
    (root / "cat/notes.txt").write_text("hello")
    (root / "empty").mkdir()
    os.mkfifo(root / "dog/pipe")
    with pytest.warns(TrialWarning) as caught:
        assert read("folder", root).classes == ["cat", "dog"]
    said = " ".join(str(warning.message) for warning in caught)
    assert all(name in said for name in ("loose.png", "cat/notes.txt", "empty", "dog/pipe"))


def test_unreadable_files_are_named_before_anything_runs(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = make_folder(tmp_path / "set")
    clean = contents(read("folder", root))
    whole = save(root / "cat/cut.jpg", noise(0, (8, 800, 3))).read_bytes()
    (root / "cat/cut.jpg").write_bytes(whole[: len(whole) // 2])
    (root / "dog/empty.png").touch()
    (root / "dog/gone.png").symlink_to("nowhere")
    png, header = (
        (root / "cat/0.png").read_bytes(),
        b"IHDR" + struct.pack(">II5B", 20000, 20000, 8, 2, 0, 0, 0),
    )
    (root / "dog/vast.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])

    assert main(settings("folder", root)) == 2
    message = capsys.readouterr().err
    for line in (
        "cut.jpg: image file is truncated",
        "empty.png: it is empty",
        "gone.png",
        "178,956,970 pixels",
    ):
        assert line in message
    assert not (tmp_path / "outputs").exists()
    with pytest.warns(TrialWarning, match=r"cut\.jpg.*empty\.png.*gone\.png.*vast\.png"):
        assert contents(read("folder", root, "dataset.skip_unreadable=true")) == clean


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("1.png 2.png", "no class folders"),
        ("train/1.png test/2.png", "no class folders under train/"),
        ("pets/cat/1.png pets/dog/1.png", "holds only the folder pets"),
        ("train/a/1.png train/b/1.png val/a/1.png valid/a/1.png", "both val/ and valid/"),
        ("train/a/1.png train/b/1.png val/A/1.png", "'a' is spelled 'A'"),
        ("a/1.png b/1.png", "Nothing is left to validate on"),
    ],
)
def test_a_wrong_layout_is_explained(tmp_path, files, message):
    for name in files.split():
        save(tmp_path / "set" / name, noise(0))
    with pytest.raises(RequestError, match=message):
        read("folder", tmp_path / "set")


@given(st.lists(st.integers(10, 60), min_size=2, max_size=6), st.floats(0.1, 0.9), st.integers(0, 2**40))
def test_a_split_is_seeded_and_keeps_the_classes_proportions(counts, share, seed):
    labels = np.repeat(np.arange(len(counts)), counts)

    def parts(**others):
        dataset = DatasetSpec(name="", _target_="", val_share=share, split_seed=seed, **others)
        return split_rows({"train": np.arange(len(labels))}, labels, "abcdef", dataset)

    train, val = parts().values()
    assert sorted([*train, *val]) == list(range(len(labels)))
    assert np.abs(np.bincount(labels[val]) - np.multiply(counts, share)).max() <= 0.5 + 1e-9
    few, same_val = parts(limit=len(counts)).values()
    assert (sorted(labels[few]), list(same_val)) == (list(range(len(counts))), list(val))
    assert set(few) <= set(train)
