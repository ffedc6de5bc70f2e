import pickle

import numpy as np
import pytest
from PIL import Image

from usb_simis import InputError
from usb_simis.data.decoding import ResizeSpec
from usb_simis.data.lazy_store import LazyStore


@pytest.fixture
def paths(tmp_path):
    """Three wide images, whose left halves have the values 10, 20 and 30, and whose right halves are black."""
    paths = [tmp_path / f"{index}.png" for index in range(3)]
    for index, path in enumerate(paths):
        Image.fromarray(np.tile(np.repeat(np.uint8([10 + 10 * index, 0]), 20), (10, 1))).save(path)
    return paths


def test_images_are_stretched_and_decoded_once(paths):
    store = LazyStore(paths, ResizeSpec(8, "stretch"), worker_count=2)
    expected = store.read(np.array([2, 0, 2]))
    assert (expected[:, :, 0, 0].tolist(), expected[:, :, 7].max()) == ([[30] * 8, [10] * 8, [30] * 8], 0)
    assert np.array_equal(pickle.loads(pickle.dumps(store)).read(np.array([2, 0, 2])), expected)
    paths[0].unlink()
    assert store.read(np.array([1, 0]))[:, 0, 0, 0].tolist() == [20, 10]


def test_images_beyond_the_size_limit_are_decoded_each_time(paths, monkeypatch):
    monkeypatch.setattr("usb_simis.data.lazy_store.MAX_CACHE_BYTES", 2 * 2 * 8 * 8 * 3)
    store = LazyStore(paths, ResizeSpec(8, "stretch"), worker_count=1)
    store.read(np.arange(3))
    for path in paths:
        path.write_bytes(b"corrupt")
    assert store.read(np.arange(2))[:, 0, 0, 0].tolist() == [10, 20]
    with pytest.raises(InputError, match=r"2\.png is unreadable"):
        store.read(np.arange(3))
