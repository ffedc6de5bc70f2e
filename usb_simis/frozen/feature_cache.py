"""A disk cache of features, keyed by image digest, so that a renamed or relabeled image is not embedded again."""

import os
import sqlite3
import zlib
from collections.abc import Sequence
from contextlib import closing, suppress

import numpy as np
from numpy.typing import NDArray

from ..data.cache_directory import create_cache_directory, get_cache_directory, mark_as_used

# The columns are the image's digest, the transform ID, the float16 features and their checksum.
_CREATE_TABLE = "CREATE TABLE IF NOT EXISTS features (image TEXT, turn INT, row BLOB, crc INT, UNIQUE (image, turn))"
_LOCK_TIMEOUT_SECONDS = 600


def _compute_checksum(digest: str, transform_id: int, blob: bytes) -> int:
    return zlib.crc32(f"{digest}{transform_id}".encode() + blob)


class FeatureCache:
    """The SQLite database `name`. A corrupt row or database is a cache miss, so its features are computed again."""

    def __init__(self, name: str) -> None:
        # SQLite's locks are unsafe on a network file system, so each node of a Slurm cluster has its own file.
        name_parts = filter(None, ("embeddings", name, os.environ.get("SLURMD_NODENAME")))
        self.path = get_cache_directory() / f"{'-'.join(name_parts)}.sqlite"

    def get(self, digests: Sequence[str], transform_id: int) -> dict[int, NDArray[np.float16]]:
        """Map the index of each of `digests` that the cache contains to its features under `transform_id`."""
        if not self.path.exists():
            return {}
        mark_as_used(self.path)
        query = "SELECT row, crc FROM features WHERE image=? AND turn=?"
        try:
            with closing(sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT_SECONDS)) as database:
                return {
                    index: np.frombuffer(blob, dtype=np.float16)
                    for index, digest in enumerate(digests)
                    for blob, checksum in database.execute(query, (digest, transform_id))
                    if isinstance(blob, bytes) and checksum == _compute_checksum(digest, transform_id, blob)
                }
        except sqlite3.DatabaseError as error:
            self._delete_if_corrupt(error)
            return {}

    def put(self, digests: Sequence[str], transform_id: int, features: NDArray[np.float16]) -> None:
        """Store the (N, D) `features` of `digests` under `transform_id`.

        A corrupt database is deleted, and nothing is stored. Any other failure raises OSError.
        """
        create_cache_directory()
        blobs = zip(digests, (vector.tobytes() for vector in features), strict=True)
        rows = [(digest, transform_id, blob, _compute_checksum(digest, transform_id, blob)) for digest, blob in blobs]
        try:
            with closing(sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT_SECONDS)) as database, database:
                database.execute(_CREATE_TABLE)
                database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?, ?, ?)", rows)
        except sqlite3.DatabaseError as error:
            if not self._delete_if_corrupt(error):
                raise OSError(f"cannot write the cache {self.path}: {error}. It is safe to delete") from None

    def _delete_if_corrupt(self, error: sqlite3.DatabaseError) -> bool:
        """Return whether `error` reports corruption, as opposed to a full disk, a lock or a missing permission."""
        is_corrupt = not isinstance(error, sqlite3.OperationalError)
        if is_corrupt:
            with suppress(OSError):
                self.path.unlink()
        return is_corrupt
