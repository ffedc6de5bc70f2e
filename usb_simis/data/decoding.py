"""Decodes paths, PIL images and arrays to square uint8 RGB arrays."""

import hashlib
import io
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from functools import partial
from itertools import batched, count, groupby, repeat
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from .. import limits
from ..settings.schema import DataSettings, Fit
from .pixels import convert_to_srgb, load_8_bit_image, load_upright, remove_transparency
from .source import ImageLike
from .workers import map_in_parallel

_CPU_BATCH_PIXELS, _GPU_BATCH_PIXELS = 2**19, 2**22
_MIN_IMAGES_FOR_PROCESSES = 512
_MAX_HASHED_JPEG_PIXELS = 2**18  # Decoding a larger JPEG at full size would dominate the decoding time.

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `limits.MAX_PIXELS` applies instead.


class _Preprocessing(Protocol):
    """The fields of a model's stored preprocessing that affect decoding."""

    resize: int
    fit: Fit
    margin: tuple[int, ...]
    white_level: float | None
    decoder_version: int


class ResizeSpec(NamedTuple):
    """The parameters of decoding. The field values, in this order, are part of cache keys.

    Attributes:
        size: The side of the square output, in pixels.
        fit: Whether an image is padded, cropped or stretched to a square.
        margin: The pixels that are first removed from the top, right, bottom and left.
        white_level: The dataset's value for white, for images with more than 8 bits whose files state none.
        decoder_version: 1 decodes as format 1 models did: white is 65535 (1 for floats), and profiles are ignored.
    """

    size: int
    fit: Fit | Literal["stretch"] = "pad"
    margin: Sequence[int] = (0, 0, 0, 0)
    white_level: float | None = None
    decoder_version: int = 2

    @classmethod
    def from_preprocessing(cls, stored: _Preprocessing) -> ResizeSpec:
        """Return the spec that `stored`, the `Preprocessing` of a model file, describes."""
        return cls(stored.resize, stored.fit, stored.margin, stored.white_level, stored.decoder_version)

    @classmethod
    def from_settings(cls, size: int, settings: DataSettings) -> ResizeSpec:
        """Return the spec for a square of `size` pixels, with the other fields from `settings`."""
        return cls(size, settings.fit, settings.margin, settings.white_level, settings.decoder_version)


class ImageInfo(NamedTuple):
    """The metadata of a decoded image. The image cache stores the field values in this order.

    Attributes:
        digest: The hash of the file's bytes.
        content_digest: The hash of the pixels or, for a large JPEG, of the compressed data without its metadata.
        dimensions: The original size, as `<short side>x<long side>`.
        is_large_jpeg: Whether `content_digest` is of compressed data.
        peak: The largest value if the image depends on the dataset's white level, and otherwise 0.
        frame_count: The number of pages or frames, of which only the first is decoded.
        error: Why the image is unreadable, or an empty string.
    """

    digest: str = ""
    content_digest: str = ""
    dimensions: str = ""
    is_large_jpeg: bool = False
    peak: float = 0
    frame_count: int = 1
    error: str = ""


class DecodedBatch(NamedTuple):
    """The (B, size, size, 3) `pixels` and the `infos` of B images. An unreadable image is black."""

    pixels: NDArray[np.uint8]
    infos: list[ImageInfo]

    @property
    def digests(self) -> list[str]:
        """The file digest of each image, which is empty for an unreadable one."""
        return [info.digest for info in self.infos]

    @property
    def errors(self) -> list[str]:
        """The error of each image, which is empty for a readable one."""
        return [info.error for info in self.infos]


def compute_batch_size(size: int, device_type: str) -> int:
    """Return the number of images of `size` pixels that a net on `device_type` takes at once."""
    batch_pixels = _CPU_BATCH_PIXELS if device_type == "cpu" else _GPU_BATCH_PIXELS
    return min(max(8, batch_pixels // size**2), 256)


def decode_batches(
    images: Iterable[ImageLike], resize_spec: ResizeSpec, hash_content: bool = False, device_type: str = "cpu"
) -> Iterator[DecodedBatch]:
    """Decode `images` to `resize_spec`, in parallel and in order. `hash_content` also computes `content_digest`.

    The batch size suits a net on `device_type`. A long stream of files is decoded in processes, because decoding a
    small file holds the GIL most of the time.
    """
    batch_size = compute_batch_size(resize_spec.size, device_type)
    known_counts = repeat(len(images)) if isinstance(images, Sized) else count(0, batch_size)

    def should_use_processes(batch: Sequence[ImageLike]) -> bool:
        are_paths = all(isinstance(image, str | Path) for image in batch)
        return next(known_counts) >= _MIN_IMAGES_FOR_PROCESSES and are_paths

    decode_one_batch = partial(decode_batch, resize_spec=resize_spec, hash_content=hash_content)
    for use_processes, batches in groupby(batched(images, batch_size, strict=False), should_use_processes):
        yield from map_in_parallel(decode_one_batch, batches, use_processes)


def decode_batch(images: Sequence[ImageLike], resize_spec: ResizeSpec, hash_content: bool = False) -> DecodedBatch:
    """Decode `images` to `resize_spec` in this thread. `hash_content` also computes `content_digest`."""
    batch = DecodedBatch(np.zeros((len(images), resize_spec.size, resize_spec.size, 3), dtype=np.uint8), [])
    for index, image in enumerate(images):
        try:
            batch.pixels[index], info = decode_image(image, resize_spec, hash_content)
        except UnidentifiedImageError:
            info = ImageInfo(error="unreadable: it is empty, or not an image that Pillow can open")
        except Image.DecompressionBombError:
            info = ImageInfo(error=f"unreadable: it has more than the limit of {limits.MAX_PIXELS:,} pixels")
        except Exception as error:  # Each format's decoder raises its own exception types for a corrupt file.
            info = ImageInfo(error=f"unreadable: {getattr(error, 'strerror', None) or str(error) or repr(error)}")
        batch.infos.append(info)
    return batch


def decode_image(
    source: ImageLike, resize_spec: ResizeSpec, hash_content: bool = False
) -> tuple[NDArray[np.uint8], ImageInfo]:
    """Return the (size, size, 3) pixels of `source` under `resize_spec`, and its metadata.

    `hash_content` also computes `content_digest`. An unreadable image raises ValueError or its decoder's exception.
    """
    path = source if isinstance(source, str | os.PathLike) else None
    original, content = _open_in_memory(source) if path is None else _open_file(path)
    width, height = original.size
    info = ImageInfo(_compute_digest(content), dimensions=f"{min(width, height)}x{max(width, height)}")
    if path is not None and original.format in ("JPEG", "MPO"):
        if hash_content and width * height > _MAX_HASHED_JPEG_PIXELS:
            scan_data = content[original.fp.tell() :]  # type: ignore[attr-defined]
            info = info._replace(content_digest=_compute_digest(scan_data), is_large_jpeg=True)
        # A large JPEG decodes several times faster at a fraction of its size.
        min_size = (1 if resize_spec.fit == "stretch" else 2) * resize_spec.size + sum(resize_spec.margin)
        original.draft(None, (min_size, min_size))
    elif path is not None:
        with suppress(Exception):  # A later frame may be corrupt.
            info = info._replace(frame_count=getattr(original, "n_frames", 1))
    scale, is_legacy = original.width / width, resize_spec.decoder_version == 1

    image, peak = load_8_bit_image(original, b"" if path is None else content, resize_spec.white_level, is_legacy)
    if hash_content and not info.content_digest:
        digest = _hash_pixels(image) if path is None or scale == 1 else compute_pixel_digest(path)
        info = info._replace(content_digest=digest)
    if any(resize_spec.margin):
        top, right, bottom, left = (math.ceil(side * scale) for side in resize_spec.margin)
        if left + right >= image.width or top + bottom >= image.height:
            raise ValueError(f"margin {list(resize_spec.margin)} removes the entire image")
        image = image.crop((left, top, image.width - right, image.height - bottom))
    profile = None if is_legacy else original.info.get("icc_profile")
    if image.mode == "CMYK":
        image, profile = convert_to_srgb(image, profile), None
    pixels = _fit_to_square(image, resize_spec.size, resize_spec.fit)
    if profile:
        pixels = np.asarray(convert_to_srgb(Image.fromarray(pixels), profile))
    if pixels.ndim == 2:
        pixels = pixels[..., None].repeat(3, 2)
    return pixels, info._replace(peak=peak)


def compute_pixel_digest(jpeg_path: str | os.PathLike[str]) -> str:
    """Return the `content_digest` that a lossless copy of the file at `jpeg_path` has."""
    return _hash_pixels(remove_transparency(load_upright(_open_file(jpeg_path)[0])))


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _hash_pixels(image: Image.Image) -> str:
    return _compute_digest(str(image.size).encode() + image.convert("RGB").tobytes())


def _open_file(path: str | os.PathLike[str]) -> tuple[Image.Image, bytes]:
    """Return the unloaded image at `path`, and the file's bytes."""
    content = _read_file_bytes(path)
    image = Image.open(io.BytesIO(content))
    if image.width * image.height > limits.MAX_PIXELS:
        raise Image.DecompressionBombError
    return image, content


def _open_in_memory(source: ImageLike) -> tuple[Image.Image, bytes]:
    """Return the PIL image or array `source` as a new image, and the bytes from which its digest is computed."""
    if isinstance(source, Image.Image):
        image = load_upright(source.copy())
    else:
        array = np.asarray(source)
        if array.dtype not in (np.uint8, np.uint16):
            raise ValueError(f"an array of pixels must be uint8, not {array.dtype}")
        image = Image.fromarray(array)
    return image, f"{image.mode}{image.size}{image.getpalette()}".encode() + image.tobytes()


def _read_file_bytes(path: str | os.PathLike[str]) -> bytes:
    if not os.path.isfile(path):
        raise ValueError("there is no such file")
    with open(path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size > limits.MAX_IMAGE_BYTES:
            raise ValueError(f"it has more than the limit of {limits.MAX_IMAGE_BYTES:,} bytes")
        return file.read()


def _fit_to_square(image: Image.Image, size: int, fit: str) -> NDArray[np.uint8]:
    if fit == "crop":
        return np.asarray(ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR))
    long_side = max(image.size)
    width, height = (size if fit == "stretch" else max(1, round(side * size / long_side)) for side in image.size)
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    if width == height:
        return pixels
    # Padding with the median color of the border adds no artificial edge.
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    border.sort(axis=0)
    canvas = np.full((size, size, *pixels.shape[2:]), border[len(border) // 2])
    top, left = (size - height) // 2, (size - width) // 2
    canvas[top : top + height, left : left + width] = pixels
    return canvas
