"""Decodes images into a store. The store of image files is cached on disk for later runs."""

import hashlib
import json
import os
import zlib
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from ..atomic import remove_stale_temporary_files, replace_atomically
from ..progress import Progress
from .cache_directory import create_cache_directory, mark_as_used, prune_cache
from .decoding import ImageInfo, ResizeSpec, decode_batches
from .source import ImageLike
from .store import FileStore, Store

_CACHE_VERSION = 3  # Increment it whenever decoding changes a pixel, or a cache file changes its layout.
_CHECKSUM_CHUNK_BYTES = 2**22
_SIGNATURES_KEY = "stamps"  # The stored key of the file signatures in an index file.


class DecodedImages(NamedTuple):
    """The `store` of N decoded images, and their N `infos`."""

    store: Store
    infos: list[ImageInfo]

    @property
    def errors(self) -> dict[int, str]:
        """The error of each unreadable image, by index."""
        return {index: info.error for index, info in enumerate(self.infos) if info.error}


def compute_cache_name(value: object) -> str:
    """Return a 16-digit hexadecimal hash of the JSON-serializable `value` and the cache version."""
    return hashlib.sha256(json.dumps([_CACHE_VERSION, value]).encode()).hexdigest()[:16]


def decode_images(images: Sequence[ImageLike], resize_spec: ResizeSpec, size: int | None = None) -> DecodedImages:
    """Decode `images` to `resize_spec`, then resize them to `size` pixels if that is provided.

    If all of `images` are paths, the result is cached, and only new or changed files are decoded.
    """
    size = size or resize_spec.size
    paths = [os.path.abspath(image) for image in images if isinstance(image, str | os.PathLike)]
    if len(paths) < len(images):
        pixels, infos = zip(*_decode_and_resize(images, resize_spec, size), strict=True)
        return DecodedImages(Store(np.stack(pixels)), list(infos))

    directory = create_cache_directory()
    signatures = [compute_cache_name([path, _get_file_signature(path)]) for path in paths]
    cache_prefix = compute_cache_name(["images", os.path.commonpath(paths), resize_spec, size])
    index_path = directory / f"{cache_prefix}-{compute_cache_name(signatures)}.json"
    with FileLock(directory / f"{cache_prefix}.lock"):  # Parallel runs wait for the one that decodes.
        if cached := _read_store(index_path):
            mark_as_used(index_path, index_path.with_suffix(".npy"))
            decoded, _ = cached
            # An error may have been transient, such as a lost network connection, so those files are retried.
            failed_paths = [paths[index] for index in decoded.errors]
            with closing(_decode_and_resize(failed_paths, resize_spec, size)) as retries:
                if all(info.error for _, info in retries):
                    return decoded
        remove_stale_temporary_files(directory, f"{cache_prefix}-*")
        prune_cache()
        previous_files = list(directory.glob(f"{cache_prefix}-*"))
        return _write_store(index_path, paths, signatures, resize_spec, size, previous_files)


def _read_store(index_path: Path) -> tuple[DecodedImages, list[str]] | None:
    """Return the cached images and their file signatures, or None if the store is missing or corrupt."""
    with suppress(OSError, ValueError, EOFError, KeyError, TypeError):
        record, store_path = json.loads(index_path.read_text()), index_path.with_suffix(".npy")
        if _compute_checksum(store_path) == record["checksum"]:
            decoded = DecodedImages(FileStore(store_path), [ImageInfo(*info) for info in record["infos"]])
            return decoded, record[_SIGNATURES_KEY]
    return None


def _compute_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHECKSUM_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _write_store(
    index_path: Path,
    paths: list[str],
    signatures: list[str],
    resize_spec: ResizeSpec,
    size: int,
    previous_files: list[Path],
) -> DecodedImages:
    """Write the store of `paths`. Unchanged images are copied from `previous_files`, which are then deleted."""
    reusable: dict[str, tuple[DecodedImages, int]] = {}  # File signature -> previous store, and index in it.
    for previous_file in previous_files:
        if previous_file.suffix == ".json" and (cached := _read_store(previous_file)):
            decoded, previous_signatures = cached
            for index, signature in enumerate(previous_signatures):
                if not decoded.infos[index].error:
                    reusable[signature] = decoded, index
    changed_paths = [path for path, signature in zip(paths, signatures, strict=True) if signature not in reusable]
    infos, store_path = [], index_path.with_suffix(".npy")
    with (
        closing(_decode_and_resize(changed_paths, resize_spec, size)) as changed_images,
        replace_atomically(store_path) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        header = {"descr": "|u1", "fortran_order": False, "shape": (len(paths), size, size, 3)}
        np.lib.format.write_array_header_1_0(file, header)
        for signature in signatures:
            if signature in reusable:
                decoded, index = reusable[signature]
                pixels, info = decoded.store.pixels[index], decoded.infos[index]
            else:
                pixels, info = next(changed_images)
            file.write(pixels.tobytes())
            infos.append(info)
    with replace_atomically(index_path) as temporary_path:
        record = {"checksum": _compute_checksum(store_path), _SIGNATURES_KEY: signatures, "infos": infos}
        temporary_path.write_text(json.dumps(record))
    for previous_file in previous_files:
        if previous_file.stem != index_path.stem:
            with suppress(OSError):  # Windows cannot delete a memory-mapped file.
                previous_file.unlink()
    return DecodedImages(FileStore(store_path), infos)


def _decode_and_resize(
    images: Sequence[ImageLike], resize_spec: ResizeSpec, size: int
) -> Generator[tuple[NDArray[np.uint8], ImageInfo]]:
    with Progress("Reading images", len(images)) as progress:
        for pixels, infos in decode_batches(images, resize_spec, hash_content=True):
            if size != resize_spec.size:
                from ..augmentation.resize import resize_pixels  # `check` does not import torch.

                pixels = resize_pixels(pixels, size)
            progress.advance(len(pixels))
            yield from zip(np.ascontiguousarray(pixels), infos, strict=True)


def _get_file_signature(path: str) -> tuple[int, ...]:
    """Return values that change with the file. They include ctime because, unlike mtime, it cannot be reset."""
    with suppress(OSError):
        file_stat = os.stat(path)
        return file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns
    return ()
