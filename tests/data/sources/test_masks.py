"""dataset=masks: however masks are stored, they give the same classes, or a message that names the file."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from runner.data.sources.cache import Cache
from runner.data.sources.mask_classes import marks_ignored
from runner.data.sources.mask_file import fit_mask, read_classes, restore_mask
from runner.data.sources.read import read_own_files
from runner.errors import RequestError
from runner.records.targets import MaskInfo, TargetInfo
from tests.support import spec_of
from tests.support.masks import COLOURS, make_masks, scene, with_palette
from tests.support.pictures import save

compose = functools.cache(spec_of)


def read(root, *overrides):
    dataset = compose("dataset=masks", "dataset.path=.", *overrides).dataset
    return read_own_files(dataset.model_copy(update={"path": root}), Cache(root.parent / "data"))


def pairs(data):
    """Each sample's pixels and classes, in the order of the files."""
    samples = data.samples.read(range(len(data.labels)))
    return samples[:, :-1].transpose(0, 2, 3, 1), samples[:, -1]


def assert_scenes(data, numbers=range(6), **how):
    for found, expected in zip(
        pairs(data), zip(*(scene(n, **how) for n in numbers), strict=True), strict=True
    ):
        np.testing.assert_array_equal(found, np.stack(expected))


def reordered(mask):
    """The same colours under other indices, as a PNG optimiser writes them."""
    order = np.random.default_rng(int(mask.sum())).permutation(3)
    return with_palette(order.argsort().astype(np.uint8)[mask], COLOURS[[0, 2, 1]][order])


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.png", "masks/{}.png"),
        ("Images/{}.bmp", "Ground Truth/{}.TIF"),
        ("imgs/{}.png", "masks/{}_mask.gif"),
        ("{}.png", "{}_mask.png"),
        ("images/{}.png", "images/{}_mask.png"),
        ("image_{}.png", "mask_{}.png"),
        ("{}_sat.png", "{}_mask.png"),
        ("images/{}_mask.png", "labels/{}_mask.png"),
        ("case{}/image.png", "case{}/mask.png"),
        ("data/images/bonn/{}.png", "data/annotations/bonn/{}_L.png"),
        ("VOC2012/JPEGImages/{}.png", "VOC2012/SegmentationClass/{}.png"),
    ],
)
def test_each_layout_pairs_the_right_files(tmp_path, image, mask):
    root = make_masks(tmp_path / "set", image=image, mask=mask)
    (root / "notes.txt").write_text("Not an image.")
    assert_scenes(read(root))


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("PART/images", "PART/masks"),
        ("img_dir/PART", "ann_dir/PART"),
        ("PART", "PART_labels"),
        ("PART", "PARTannot"),
    ],
)
def test_the_folders_say_which_part_a_pair_is_in(tmp_path, image, mask):
    for first, part in enumerate(("train", "valid", "test")):
        folders = (f"{folder.replace('PART', part)}/{{}}.png" for folder in (image, mask))
        make_masks(tmp_path / "set", 2, *folders, first=2 * first)
    data = read(tmp_path / "set")
    numbers = {part: [int(data.names[row][-6:-4]) for row in rows] for part, rows in data.parts.items()}
    assert numbers == {"train": [0, 1], "val": [2, 3], "test": [4, 5]}


def test_voc_is_split_by_its_lists_and_its_other_files_are_left_alone(tmp_path):
    root = make_masks(tmp_path / "set", 4, "JPEGImages/{}.png", "SegmentationClass/{}.png", with_palette)
    make_masks(root, 6, "JPEGImages/{}.png", "SegmentationObject/{}.png")
    (lists := root / "ImageSets/Segmentation").mkdir(parents=True)
    (lists / "train.txt").write_bytes(b"\xef\xbb\xbf00\r\n02 \r\n\r\n03")
    (lists / "val.txt").write_text("01\n")
    data = read(root)
    assert_scenes(data, range(4))
    assert {part: rows.tolist() for part, rows in data.parts.items()} == {"train": [0, 2, 3], "val": [1]}
    (lists / "val.txt").write_text("01\n05\n")
    with pytest.raises(RequestError, match=r"JPEGImages/05\.png has no mask"):
        read(root)


def test_folders_of_other_names_are_named_by_the_settings(tmp_path):
    root = make_masks(tmp_path / "set", 6, "rgb/{}.png", "drawn/{}.png")
    make_masks(root, 6, "depth/{}.png", "previews/{}.png", first=1)
    with pytest.raises(RequestError, match=r"has no masks.*dataset\.mask_folder"):
        read(root)
    assert_scenes(read(root, "dataset.image_folder=rgb", "dataset.mask_folder=drawn"))


ENCODINGS = {
    "grey": (Image.fromarray, ["0", "1", "2"]),
    "palette": (with_palette, ["0", "1", "2"]),
    "from_one": (lambda mask: mask + 1, ["1", "2", "3"]),
    "spread": (lambda mask: np.uint8([0, 128, 255])[mask], ["0", "128", "255"]),
    "deep": (lambda mask: mask * np.uint16(1000), ["0", "1000", "2000"]),
    "grey_as_rgba": (lambda mask: Image.fromarray(mask).convert("RGBA"), ["0", "1", "2"]),
    "colour": (lambda mask: COLOURS[[0, 2, 1]][mask], ["#000000", "#008000", "#800000"]),
    "own_palettes": (reordered, ["#000000", "#008000", "#800000"]),
    "some_palettes": (lambda mask: with_palette(mask) if mask.sum() % 2 else mask, ["0", "1", "2"]),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_each_encoding_gives_the_same_classes_and_is_written_back(tmp_path, encoding):
    draw, names = ENCODINGS[encoding]
    root = make_masks(tmp_path / "set", draw=draw)
    data = read(root)
    assert_scenes(data)
    assert data.target_info.names == names
    np.testing.assert_array_equal(data.labels[0], np.bincount(scene(0)[1].ravel()))
    written = save(tmp_path / "written.png", restore_mask(scene(0)[1], data.target_info, (12, 12), "stretch"))
    np.testing.assert_array_equal(read_classes(written, data.target_info.masks, None), scene(0)[1])
    if encoding != "some_palettes":
        mode = "I" if encoding == "deep" else "RGB"
        with Image.open(written) as ours, Image.open(root / "masks/00.png") as theirs:
            assert ours.convert(mode).tobytes() == theirs.convert(mode).tobytes()


@pytest.mark.parametrize(
    "draw", [lambda m: m * 255, lambda m: m > 0, lambda m: Image.fromarray(m * 255).quantize()]
)
def test_black_and_white_are_two_classes(tmp_path, draw):
    assert_scenes(read(make_masks(tmp_path / "set", draw=draw, classes=2)), classes=2)


def test_255_beside_class_numbers_does_not_count(tmp_path):
    root = make_masks(tmp_path / "set", draw=with_palette, ignores=True)
    with pytest.warns(match="255 is taken to mark pixels that do not count"):
        assert_scenes(read(root), ignores=True)
    assert read(root, "dataset.ignore_value=null").target_info.names == ["0", "1", "2", "255"]
    data = read(root, "dataset.ignore_value=[0,255]", "dataset.names=[void,red,green]")
    assert data.target_info.names == ["red", "green"]
    np.testing.assert_array_equal(
        pairs(data)[1][1], np.uint8([255, 0, 1, 255])[scene(1, ignores=True)[1].clip(0, 3)]
    )
    assert marks_ignored({0, 15, 255})
    assert marks_ignored({*range(150), 255})


def test_a_colour_can_be_ignored(tmp_path):
    root = make_masks(
        tmp_path / "set",
        draw=lambda mask: with_palette(mask, COLOURS[[0, 2, 1]]).convert("RGB"),
        ignores=True,
    )
    assert_scenes(read(root, "dataset.ignore_value='#E0E0C0'"), ignores=True)
    with pytest.raises(RequestError, match="Give a colour"):
        read(root, "dataset.ignore_value=255")


def test_classes_are_named_by_a_file_or_the_settings(tmp_path):
    root = make_masks(tmp_path / "set")
    (root / "classes.txt").write_text("ground\r\nStraße \r\n\r\ntree\r\nunseen\r\n", "utf-16")
    assert read(root).target_info.names == ["ground", "Straße", "tree", "unseen"]
    with pytest.raises(RequestError, match=r"2 names of classes .* 3 values: 0, 1, 2"):
        read(root, "dataset.names=[a,b]")


@pytest.mark.parametrize("fit", ["stretch", "pad"])
def test_a_resized_mask_has_only_its_own_values_and_still_fits_its_image(tmp_path, fit):
    root = make_masks(tmp_path / "set", draw=lambda mask: mask * 100, shape=(8, 12))
    with pytest.warns(match="6 of the 6 images and masks are made 36x36"):
        images, masks = pairs(read(root, "dataset.size=36", f"dataset.fit={fit}"))
    counts = masks != 255
    assert set(masks[counts].tolist()) == {0, 1, 2}
    assert counts.mean() == pytest.approx(1 if fit == "stretch" else 8 / 12)
    assert (images.argmax(-1) == masks)[counts].mean() > 0.96


@given(st.integers(6, 20), st.integers(6, 20), st.integers(2, 3), st.sampled_from(["stretch", "pad"]))
def test_an_enlarged_mask_is_restored_exactly(height, width, factor, fit):
    masks = MaskInfo(encoding="grey", values=[0, 1, 2], colours=[0, 1, 2], ignored=[])
    mask, info = scene(0, (height, width))[1], TargetInfo(kind="masks", names=list("abc"), masks=masks)
    square = fit_mask(mask, factor * max(height, width), fit)
    np.testing.assert_array_equal(restore_mask(square, info, (width, height), fit), mask)


@pytest.mark.parametrize("ending", ["png", "tif"])
def test_a_mask_fits_its_image_as_a_viewer_shows_it(tmp_path, ending):
    root = make_masks(tmp_path / "set", image=f"images/{{}}.{ending}", shape=(8, 12))
    with pytest.warns(match="are made"):
        upright = pairs(read(root))
    (exif := Image.Exif())[0x0112] = 6
    save(root / f"images/00.{ending}", np.rot90(scene(0, (8, 12))[0]).copy(), exif=exif)
    with pytest.warns(match="are made"):
        np.testing.assert_array_equal(pairs(read(root))[0], upright[0])


def test_files_without_a_partner_are_named(tmp_path):
    root = make_masks(tmp_path / "set", 8)
    (root / "masks/06.png").unlink()
    (root / "images/07.png").unlink()
    with pytest.raises(RequestError, match=r"images/06\.png has no mask\n  masks/07\.png has no image"):
        read(root)
    with pytest.warns(match="Left out: images/06"):
        assert_scenes(read(root, "dataset.skip_unpaired=true"))
    save(root / "images/00.jpg", scene(0)[0])
    with pytest.raises(RequestError, match=r"one name: images/00\.jpg, images/00\.png, masks/00\.png"):
        read(root)


def test_one_message_names_every_file_that_cannot_be_used(tmp_path):
    root = make_masks(tmp_path / "set")
    save(root / "masks/00.png", scene(0, (12, 13))[1])
    save(root / "masks/01.png", scene(1)[1], format="jpeg")
    save(root / "masks/02.png", np.stack([scene(2)[1]] * 4, axis=-1))
    (root / "images/03.png").write_bytes(b"")
    with pytest.raises(RequestError) as caught:
        read(root)
    assert [line.partition(";")[0] for line in str(caught.value).splitlines()[1:-1]] == [
        "  masks/00.png: it has 13x12 pixels, but its image has 12x12",
        "  masks/01.png: it is a JPEG, which changes values",
        "  masks/02.png: it has transparent pixels",
        "  images/03.png: it is empty",
    ]


@pytest.mark.parametrize("ending", ["jpg", "png"])
def test_smoothed_masks_need_a_threshold(tmp_path, ending):
    def smoothed(mask):
        edges = np.random.default_rng(0).integers(0, 30, mask.shape, np.uint8)
        return np.where(mask, 255 - edges, edges)

    root = make_masks(tmp_path / "set", mask=f"masks/{{}}.{ending}", draw=smoothed, classes=2)
    with pytest.raises(RequestError, match=r"dataset\.threshold=128"):
        read(root)
    assert_scenes(read(root, "dataset.threshold=128"), classes=2)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("dataset.fit=crop", "would cut labelled pixels"),
        ("+dataset.resize=16", "no use for dataset.resize"),
        ("dataset.ignore_value=[1,2]", "only the value 0"),
        ("dataset.names=[a,b,a]", "'a' twice"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, override, message):
    with pytest.raises(RequestError, match=message):
        read(make_masks(tmp_path / "set"), override)
