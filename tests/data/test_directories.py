"""Reading, decoding and splitting a directory of images."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from usb_simis import InputError
from usb_simis.data.annotations import read_source
from usb_simis.data.decoding import ResizeSpec, decode_image
from usb_simis.data.splitting import decode_source, split_dataset
from usb_simis.settings.schema import Settings
from usb_simis.testing.toy_runs import CLASSES, write_dataset, write_images


def load_split(root, **overrides):
    settings = Settings(include_lb_to_ulb=False, **overrides)
    return split_dataset(decode_source(read_source(root, settings), ResizeSpec(16)), settings)


def test_read_source_gives_equal_data_for_nested_and_flat_layouts(tmp_path):
    write_dataset(tmp_path / "nested", test=())
    write_images(tmp_path / "flat", (18, 6, 3), seed=0)
    write_images(tmp_path / "flat/Unlabelled/first/second", (12, 12, 12), seed=1, classes=None)
    nested, flat = load_split(tmp_path / "nested"), load_split(tmp_path / "flat")
    assert nested.classes == flat.classes == CLASSES
    assert np.array_equal(nested.store.pixels, flat.store.pixels)
    assert np.array_equal(nested.labels, flat.labels)


def test_split_uses_or_reports_each_image_once(tmp_path):
    root = write_dataset(tmp_path / "data")
    (root / "train/.ipynb_checkpoints").mkdir()
    (root / "train/aaa_empty").mkdir()
    (root / "train/.DS_Store").write_text("x")
    (root / "train/blue/empty.jpg").touch()
    (root / "train/blue/truncated.png").write_bytes((root / "train/amber/000.png").read_bytes()[:200])
    (root / "test/amber/copy.png").write_bytes((root / "train/amber/000.png").read_bytes())
    (root / "train/no_class.png").write_bytes((root / "train/amber/001.png").read_bytes())
    split = load_split(root)
    used_paths = [
        split.names[index] for index in np.concatenate([split.labeled, split.unlabeled, split.val, split.test])
    ]
    skipped_paths = [issue.path for issue in split.problems]
    assert split.classes == CLASSES
    assert sorted(path.rpartition("/")[2] for path in skipped_paths) == [
        "copy.png",
        "empty.jpg",
        "no_class.png",
        "truncated.png",
    ]
    assert sorted(used_paths + skipped_paths) == sorted(str(path) for path in root.rglob("*.??g"))


def test_image_cache_decodes_only_changed_files(tmp_path, monkeypatch):
    root = write_dataset(tmp_path / "data")
    original_pixels, decoded_paths = np.array(load_split(root).store.pixels), []
    monkeypatch.setattr(
        "usb_simis.data.decoding.decode_image",
        lambda path, *options: decoded_paths.append(path) or decode_image(path, *options),
    )
    (root / "train/amber/001.png").unlink()
    Image.new("RGB", (16, 16), (1, 2, 3)).save(root / "train/amber/000.png")
    assert load_split(root).store.pixels[0, 0, 0].tolist() == [1, 2, 3]
    assert np.array_equal(load_split(root).store.pixels[1:], original_pixels[2:])
    assert decoded_paths == [str(root / "train/amber/000.png")]


def test_split_dataset_samples_long_tailed_counts_from_the_seed(tmp_path):
    root = write_dataset(tmp_path / "data", train=(30, 30, 30), unlabeled=())
    overrides = {"num_labels": 8, "lb_imb_ratio": 4, "ulb_num_labels": 20, "ulb_imb_ratio": -4}
    split = load_split(root, **overrides)
    assert np.bincount(split.labels[split.labeled]).tolist() == [8, 4, 2]
    assert np.bincount(split.labels[split.unlabeled]).tolist() == [5, 10, 20]
    assert not set(split.labeled) & set(split.unlabeled)
    assert np.array_equal(split.labeled, load_split(root, **overrides).labeled)
    assert not np.array_equal(split.labeled, load_split(root, seed=5, **overrides).labeled)


def test_labeled_fraction_keeps_at_least_one_label_per_class(data):
    split = load_split(data, labeled_fraction=0.25)
    assert np.bincount(split.labels[split.labeled]).tolist() == [4, 1, 1]
    assert len(split.unlabeled) == 36 + 21


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_labels": 30}, "class 'blue' has 6"),
        ({"num_labels": 10, "lb_imb_ratio": 100}, "leaves a class with no label"),
        ({"num_labels": 4}, "must be divisible by the 3 classes"),
        ({"lb_imb_ratio": 5}, "lb_imb_ratio needs num_labels"),
    ],
)
def test_split_dataset_rejects_unsatisfiable_counts(data, overrides, message):
    with pytest.raises(InputError, match=message):
        load_split(data, **overrides)


def test_decode_image_pad_keeps_both_ends_of_a_wide_image():
    image = np.full((20, 260, 3), 255, dtype=np.uint8)
    image[:, :20], image[:, -20:] = (255, 0, 0), (0, 0, 255)
    pixels, _ = decode_image(image, ResizeSpec(52, "pad"))
    assert [pixels[26, 1].tolist(), pixels[26, -2].tolist(), pixels[0, 0].tolist()] == [
        [255, 0, 0],
        [0, 0, 255],
        [255] * 3,
    ]


@pytest.mark.parametrize(
    ("image", "suffix", "expected"),
    [
        (Image.fromarray(np.full((8, 8), 257 * 100, dtype=np.uint16)), "png", [100] * 3),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "png", [255] * 3),
        (Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "tif", [0, 255, 255]),
        (Image.new("RGB", (8, 8), (255, 0, 0)).convert("P"), "gif", [255, 0, 0]),
    ],
)
def test_decode_image_converts_each_mode_to_rgb(tmp_path, image, suffix, expected):
    image.save(tmp_path / f"image.{suffix}")
    assert decode_image(tmp_path / f"image.{suffix}", ResizeSpec(8, "pad"))[0][4, 4].tolist() == expected


def test_decode_image_applies_exif_orientation_before_the_margin(tmp_path):
    pixels = np.zeros((400, 400, 3), dtype=np.uint8)
    pixels[:, 320:] = 255  # The EXIF orientation rotates this band to the bottom.
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(pixels).save(tmp_path / "rotated.JPG", exif=exif)
    assert decode_image(tmp_path / "rotated.JPG", ResizeSpec(10, "crop"))[0][-1].min() > 240
    assert decode_image(tmp_path / "rotated.JPG", ResizeSpec(10, "pad", (0, 0, 80, 0)))[0].max() < 10
    assert decode_image(tmp_path / "rotated.JPG", ResizeSpec(10, "pad", (0, 0, 40, 0)))[0].max() > 100


def test_decode_source_skips_an_image_smaller_than_the_margin(tmp_path):
    root = write_dataset(tmp_path / "data", unlabeled=(), test=())
    Image.new("RGB", (6, 6)).save(root / "train/blue/tiny.png")
    split = decode_source(read_source(root, Settings()), ResizeSpec(8, "pad", (0, 0, 6, 0)))
    assert [issue.problem for issue in split.problems] == ["unreadable: margin [0, 0, 6, 0] removes the entire image"]


def test_decode_image_crop_fills_the_square():
    image = np.zeros((10, 30, 3), dtype=np.uint8)
    image[:, 8:22] = 200
    assert (decode_image(image, ResizeSpec(8, "crop"))[0] == 200).all()


def test_split_dataset_removes_conflicting_labels_of_identical_images(tmp_path):
    root = write_dataset(tmp_path / "data", unlabeled=(), test=())
    (root / "train/blue/duplicate.png").write_bytes((root / "train/amber/000.png").read_bytes())
    split = load_split(root)
    assert split.labeled_counts == [17, 6, 3]
    assert [split.names[index] for index in split.unlabeled] == [issue.path for issue in split.problems]
    assert all("conflicting labels 'amber', 'blue'" in issue.problem for issue in split.problems)


def test_decode_source_skips_a_test_duplicate_of_a_validation_image(tmp_path):
    root = write_dataset(tmp_path / "data", val=(1, 1, 1))
    (root / "test/amber/duplicate.png").write_bytes((root / "val/amber/000.png").read_bytes())
    split = load_split(root)
    assert (len(split.val), len(split.test)) == (3, 15)
    assert "identical to the validation image" in split.problems[0].problem


def test_file_store_is_unchanged_after_releasing_pages(tmp_path, monkeypatch):
    root = write_dataset(tmp_path / "data")
    expected = np.array(load_split(root).store.pixels)
    monkeypatch.setattr("usb_simis.data.store._MAX_RESIDENT_BYTES", 0)
    store = load_split(root).store
    assert np.array_equal(store.pixels[[3, 1]], expected[[3, 1]])
    assert np.array_equal(store.pixels, expected)
