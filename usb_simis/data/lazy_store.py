"""A store that decodes each image file when it is first read, for datasets that are too large to decode up front."""

import math
import os
import shutil
from collections.abc import Sequence
from tempfile import TemporaryFile

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from .cache_directory import MAX_CACHE_BYTES, create_cache_directory
from .decoding import ResizeSpec, decode_batch
from .store import Store
from .workers import map_in_parallel


class LazyStore(Store):
    """The image files at `paths`, which `worker_count` threads decode to `resize_spec`.

    Decoded images are kept in an unnamed temporary file in the cache directory. If that would exceed half of the
    cache's limit or of the free space, the remaining images are decoded each time they are read.
    """

    def __init__(self, paths: Sequence[str | os.PathLike[str]], resize_spec: ResizeSpec, worker_count: int) -> None:
        self.paths, self.resize_spec, self.worker_count = paths, resize_spec, worker_count
        directory, shape = create_cache_directory(), (resize_spec.size, resize_spec.size, 3)
        max_bytes = min(MAX_CACHE_BYTES, shutil.disk_usage(directory).free) // 2
        self._capacity, self._image_bytes = max_bytes // math.prod(shape), math.prod(shape)
        self._file = TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115 (open as long as the store exists)
        self._is_stored, self._owner_pid = np.zeros(len(paths), dtype=bool), os.getpid()
        super().__init__(np.empty((0, *shape), dtype=np.uint8))

    def read(self, indices: NDArray[np.int64]) -> NDArray[np.uint8]:
        """Return the images at `indices`. Raises InputError for an unreadable file."""
        pixels = np.empty((len(indices), *self.item_shape), dtype=np.uint8)
        # A forked loader worker shares the file's offset with its parent, so it must not use the file.
        is_owner = os.getpid() == self._owner_pid
        is_stored = self._is_stored[indices] & is_owner
        for position in np.flatnonzero(is_stored):
            self._file.seek(indices[position] * self._image_bytes)
            self._file.readinto(pixels[position])
        if not is_stored.all():
            pixels[~is_stored] = self._decode_images(indices[~is_stored])
        for position in np.flatnonzero(~is_stored & (indices < self._capacity) & is_owner):
            self._file.seek(indices[position] * self._image_bytes)
            self._is_stored[indices[position]] = self._file.write(pixels[position]) == self._image_bytes
        return pixels

    def _decode_images(self, indices: NDArray[np.int64]) -> NDArray[np.uint8]:
        def decode_chunk(chunk: NDArray[np.int64]) -> NDArray[np.uint8]:
            batch = decode_batch([self.paths[index] for index in chunk], self.resize_spec)
            for index, error in zip(chunk, batch.errors, strict=True):
                if error:
                    raise InputError(f"{self.paths[index]} is {error}")
            return batch.pixels

        chunks = np.array_split(indices, min(len(indices), self.worker_count))
        return np.concatenate(list(map_in_parallel(decode_chunk, chunks, False, self.worker_count)))

    def _fits_on_gpu(self, device: object) -> bool:
        return False

    def __reduce__(self) -> tuple[type[Store], tuple[object, ...]]:
        """Pickle the arguments only."""
        return LazyStore, (self.paths, self.resize_spec, self.worker_count)
