"""The image and feature caches do not change results, and have a bounded size."""

import os
import time
from pathlib import Path

import numpy as np
import pytest
from support import get_check_error, have_equal_weights, train_run

from usb_simis.data.decoding import ResizeSpec
from usb_simis.data.image_cache import decode_images
from usb_simis.frozen.feature_cache import FeatureCache


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/usb-simis"


def zero_middle_bytes(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2 + 200)
        file.write(bytes(3000))


def truncate_to_half(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(
    ("preset", "pattern", "corrupt_file"),
    [
        ("scratch", "*.npy", zero_middle_bytes),
        ("frozen", "*.sqlite", zero_middle_bytes),
        ("frozen", "*.sqlite", truncate_to_half),
    ],
)
def test_corrupt_cache_is_rebuilt(data, stub_hub, cache_directory, preset, pattern, corrupt_file):
    expected = train_run(data, preset, img_size=28, out="expected")
    (path,) = cache_directory.glob(pattern)
    corrupt_file(path)
    assert have_equal_weights(train_run(data, preset, img_size=28).checkpoint["model"], expected.checkpoint["model"])


def test_cache_is_pruned_by_age_and_size(data, cache_directory):
    cache_directory.mkdir(parents=True)
    for name, age_days, gigabytes in (("stale", 90, 0), ("excess", 9, 15), ("recent", 5, 15), ("in_use", 0, 1)):
        (path := cache_directory / f"{name}.sqlite").touch()
        os.truncate(path, gigabytes * 10**9)  # A sparse file.
        os.utime(path, (time.time() - age_days * 86400,) * 2)
    decode_images(sorted(data.glob("test/*/*")), ResizeSpec(8))
    assert sorted(path.stem for path in cache_directory.glob("*.sqlite")) == ["in_use", "recent"]


def test_unwritable_cache_error_names_the_variable(data):
    Path("cache").write_text("not a directory")
    assert "Set XDG_CACHE_HOME" in get_check_error(data)


def test_slurm_nodes_do_not_share_a_database(monkeypatch, cache_directory):
    for node in ("first", "second"):
        monkeypatch.setenv("SLURMD_NODENAME", node)
        FeatureCache("abc").put(["digest"], 0, np.ones((1, 4), dtype=np.float16))
    assert len(list(cache_directory.glob("*.sqlite"))) == 2
