"""Bit depths, color profiles, pages and duplicates."""

import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms
from support import check_data, run_command, train_run, write_unique_images

import usb_simis
from usb_simis.data.annotations import read_source
from usb_simis.data.decoding import ResizeSpec, decode_batches
from usb_simis.data.splitting import decode_source
from usb_simis.settings.schema import TableSettings
from usb_simis.testing.toy_runs import CONVERGING_RUN, write_dataset


def decode_center_pixel(path):
    (batch,) = decode_batches([path], ResizeSpec(8))
    assert batch.errors == [""]
    return batch.pixels[0, 4, 4].tolist()


def write_16_bit_png(path, values, extra_chunks=()):
    """Write `values` as a PNG. Pillow can write neither 16-bit color nor the `extra_chunks` of these tests."""
    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2 if values.ndim == 3 else 0, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [(b"IHDR", header), *extra_chunks, (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    packed = (
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data)) for name, data in chunks
    )
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(packed))
    return path


def build_display_p3_profile():
    """Return the sRGB profile with Display P3's primaries, which has the same transfer curve."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {b"rXYZ": (0.5151, 0.2412, -0.001), b"gXYZ": (0.292, 0.6922, 0.0419), b"bXYZ": (0.1571, 0.0666, 0.7841)}
    for tag, values in primaries.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in values))
    return bytes(profile)


def convert_to_12_bits(source, target):
    for path in Path(source).rglob("*.png"):
        (output_path := Path(target, path.relative_to(source))).parent.mkdir(parents=True, exist_ok=True)
        write_16_bit_png(output_path, np.asarray(Image.open(path), dtype=np.uint16) * 16)


def test_decode_uses_the_stated_bit_depth():
    tifffile.imwrite("stated.tif", np.full((8, 8), 819, dtype=np.uint16), extratags=[(281, "H", 1, 4095)])
    assert decode_center_pixel("stated.tif") == [51] * 3
    assert decode_center_pixel(write_16_bit_png("stated.png", np.full((8, 8), 819), [(b"sBIT", b"\x0c")])) == [51] * 3


@pytest.mark.parametrize(
    ("dtype", "peak"), [(np.uint16, 1023), (np.uint16, 4095), (np.uint16, 255), (np.float32, 4095), (np.float32, 1)]
)
def test_decode_source_uses_one_scale_for_the_training_images(dtype, peak):
    for path, fraction in {"train/a/0.tif": 1, "train/b/1.tif": 0.2, "test/b/2.tif": 1.5}.items():
        Path(path).parent.mkdir(parents=True)
        Image.fromarray(np.full((8, 8), fraction * peak).round(0 if peak > 1 else 3).astype(dtype)).save(path)
    split = decode_source(read_source(".", TableSettings()), ResizeSpec(8))
    assert split.store.pixels[:, 4, 4, 0].tolist() == [255, 51, 255]


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"byteorder": ">"}])
def test_decode_keeps_the_low_bytes_of_16_bit_color(options):
    values = np.full((8, 8, 3), [4095, 819, 0], dtype=np.uint16)
    tifffile.imwrite("color.tif", values, photometric="rgb", **options)
    assert (
        decode_center_pixel("color.tif") == decode_center_pixel(write_16_bit_png("color.png", values)) == [255, 51, 0]
    )


def test_predict_matches_on_8_bit_and_12_bit_images(trained_run, data):
    convert_to_12_bits(data / "test", "12_bit")
    actual, expected = (usb_simis.predict(trained_run.path, images) for images in ("12_bit", data / "test"))
    assert [row.label for row in actual] == [row.label for row in expected]
    assert [row.confidence for row in actual] == pytest.approx([row.confidence for row in expected], abs=0.01)


def test_model_stores_the_white_level(data):
    convert_to_12_bits(data, "12_bit")
    model = usb_simis.load(train_run("12_bit", **CONVERGING_RUN).path)
    assert model.results["test"]["balanced_accuracy"] > 0.9
    dark = np.full((16, 16, 3), [12, 30, 60], dtype=np.uint8)
    (actual,), (expected,) = model.predict(write_16_bit_png("dark.png", dark.astype(int) * 16)), model.predict(dark)
    assert (actual.label, actual.confidence) == (expected.label, expected.confidence)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_decode_applies_the_color_profile(suffix):
    Image.new("RGB", (8, 8), (234, 51, 35)).save(f"red.{suffix}", icc_profile=build_display_p3_profile())
    assert decode_center_pixel(f"red.{suffix}") == pytest.approx([255, 0, 0], abs=6)
    Image.new("RGB", (8, 8), (234, 51, 35)).save(f"corrupt.{suffix}", icc_profile=b"corrupt")
    assert decode_center_pixel(f"corrupt.{suffix}") == [234, 51, 35]


def test_decode_inverts_16_bit_white_is_zero():
    tifffile.imwrite("negative.tif", np.full((8, 8), 257 * 200, dtype=np.uint16), photometric="miniswhite")
    assert decode_center_pixel("negative.tif") == [55] * 3


def test_decode_ignores_corrupt_exif():
    path = write_16_bit_png("exif.png", np.full((8, 8), 257 * 200), [(b"eXIf", b"corrupt data")])
    assert decode_center_pixel(path) == [200] * 3


def test_check_and_predict_report_multipage_images(trained_run):
    write_unique_images("data/a/0.png", "data/b/1.png")
    first_page, *other_pages = (Image.new("L", (8, 8), value) for value in range(10))
    first_page.save("data/a/stack.tif", save_all=True, append_images=other_pages)
    (issue,) = check_data("data")["problems"]
    assert "first of its 10 pages" in issue["problem"]
    assert "first of its 10 pages" in run_command("predict", trained_run.path, "data").stderr


@pytest.mark.parametrize("size", [40, 600])
def test_check_finds_held_out_duplicates_by_pixels(size):
    root = write_dataset(Path("data"), unlabeled=())
    Image.open(root / "train/amber/000.png").resize((size, size)).save(photo := root / "train/amber/photo.jpg")
    content = photo.read_bytes()
    (root / "test/amber/commented.jpg").write_bytes(content[:2] + b"\xff\xfe\x00\x04hi" + content[2:])
    assert check_data(root)["test"] == 15
    Image.open(photo).save(root / "test/amber/lossless.png")
    Image.open(root / "train/blue/018.png").convert("RGBA").save(root / "test/blue/opaque.tif")
    summary = check_data(root)
    assert (summary["test"], len(summary["problems"])) == (15, 3)


def test_evaluate_excludes_and_counts_training_images(trained_run, data):
    shutil.copytree(data / "train", "copies/test")
    model = usb_simis.load(shutil.copy(trained_run.path / "model.safetensors", "standalone.safetensors"))
    with pytest.raises(usb_simis.InputError, match="has seen all 27"):
        model.evaluate("copies")
    shutil.copytree(data / "test", "copies/test/amber/new")
    Image.open(data / "unlabeled/000.png").save("copies/test/amber/converted.bmp")
    metrics = model.evaluate("copies")
    assert (metrics["images"], metrics["excluded_training_images"]) == (15, 28)
