"""Encodes images for embedding in a page."""

import base64
import io
from collections.abc import Iterable, Iterator

from PIL import Image

from ..data.decoding import ResizeSpec, decode_batches
from ..data.source import ImageLike

THUMBNAIL_SIZE = 96


def encode_thumbnails(images: Iterable[ImageLike], size: int, resize_spec: ResizeSpec) -> Iterator[str]:
    """Yield a base64 JPEG of each of `images`, decoded as in `resize_spec` but padded to a square of `size` pixels."""
    for batch in decode_batches(images, resize_spec._replace(size=size, fit="pad")):
        for pixels in batch.pixels:
            Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=80, optimize=True)
            yield base64.b64encode(buffer.getvalue()).decode()
