"""Converts images of any bit depth, orientation and color profile to upright 8-bit sRGB."""

import io
import math
from contextlib import suppress
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageOps
from PIL.ExifTags import Base as Tag

_STANDARD_WHITE_LEVELS = [2**bit_count - 1 for bit_count in (8, 10, 12, 14, 16)]
_MIN_STANDARD_PEAK = 64
_HOT_PIXEL_FRACTION = 1e-4
_WHITE_IS_ZERO = 0  # A value of TIFF's PhotometricInterpretation tag.


def load_upright(image: Image.Image) -> Image.Image:
    """Load `image`, apply its EXIF orientation in place, and return it."""
    image.load()
    with suppress(Exception):  # Corrupt EXIF data raises many exception types, and leaves the pixels valid.
        ImageOps.exif_transpose(image, in_place=True)
    return image


def load_8_bit_image(
    image: Image.Image, content: bytes, dataset_white_level: float | None, is_legacy: bool
) -> tuple[Image.Image, float]:
    """Return the image upright, opaque and with 8 bits per sample, and its `ImageInfo.peak`.

    Args:
        image: The image, which must still be unloaded if it is from a file.
        content: The bytes of its file, or empty if it has none.
        dataset_white_level: The value for white if the file states none. None derives it from the image.
        is_legacy: True for `decoder_version` 1.

    Raises:
        ValueError: If a sample is negative, not finite or, with `is_legacy`, above the white level.
    """
    is_float = image.mode == "F"
    has_16_bit_color = not is_legacy and content and ";16" in str(image.tile)  # type: ignore[attr-defined]
    image = load_upright(image)
    if image.mode.startswith("I") or image.mode == "F":  # Grayscale with more than 8 bits per sample.
        values = np.asarray(image, dtype=np.float32)
    elif has_16_bit_color and _select_low_bytes(low_bytes := Image.open(io.BytesIO(content))):
        values = 256 * np.asarray(image, dtype=np.float32) + np.asarray(load_upright(low_bytes))
    else:
        return remove_transparency(image), 0
    if not 0 <= values.min() <= values.max() < math.inf:
        raise ValueError("it has negative, infinite or NaN values")
    if is_legacy:
        legacy_white_level = 1 if is_float else 65535
        if values.max() > legacy_white_level:
            raise ValueError(f"its values lie outside 0 to {legacy_white_level}")
        return _scale_to_8_bits(values, legacy_white_level), 0
    white_level, peak = _read_stated_white_level(image, content, values), 0.0
    if white_level is None:
        peak = _measure_peak(values[..., :3] if values.ndim == 3 else values)
        white_level = _select_white_level(peak, is_float, dataset_white_level)
    # Pillow applies this tag only up to 8 bits per sample.
    is_inverted = getattr(image, "tag_v2", {}).get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO
    return remove_transparency(_scale_to_8_bits(values, white_level, is_inverted)), peak


def _select_low_bytes(image: Image.Image) -> bool:
    """Make the unloaded `image` decode the low byte of each 16-bit color sample, where Pillow keeps the high byte.

    Returns False, and changes nothing, if `image` has no such samples.
    """
    tiles = getattr(image, "tile", None)
    if not tiles or image.format not in ("PNG", "TIFF") or image.mode not in ("RGB", "RGBA"):
        return False
    layout, _, depth = (tiles[0].args if image.format == "PNG" else tiles[0].args[0]).partition(";")
    if layout != image.mode or depth not in ("16B", "16L", "16N"):
        return False
    rawmode = f"{layout};16{'L' if depth == '16B' else 'B'}"
    tiles[:] = [tile._replace(args=rawmode if image.format == "PNG" else (rawmode, *tile.args[1:])) for tile in tiles]
    return True


def _read_stated_white_level(image: Image.Image, content: bytes, values: NDArray[np.float32]) -> float | None:
    """Return the white level below 65535 that the TIFF or PNG file `content` states for `values`, if any."""
    if image.format == "TIFF":
        tags = image.tag_v2  # type: ignore[attr-defined]
        white_level = 2 ** int(np.max(tags.get(Tag.BitsPerSample, 16))) - 1
        # Some writers store each image's own maximum in this tag, which is not a bit depth.
        if (max_value := np.max(tags.get(Tag.MaxSampleValue, 0))) in _STANDARD_WHITE_LEVELS:
            white_level = int(max_value)
    elif image.format == "PNG" and (offset := content.find(b"sBIT", 0, content.find(b"IDAT"))) > 0:
        bit_count = min(content[offset + 4], 16)
        # The PNG standard scales such samples to 16 bits, which leaves the low bits of a dark image at zero.
        white_level = 2**bit_count - 1 if (values % 2 ** (16 - bit_count)).any() else 65535
    else:
        return None
    return white_level if values.max() <= white_level < 65535 else None


def _measure_peak(values: NDArray[np.float32]) -> float:
    """Return the largest of `values`, excluding the top `_HOT_PIXEL_FRACTION` of them."""
    index = values.size - 1 - int(_HOT_PIXEL_FRACTION * values.size)
    return float(np.partition(values, index, axis=None)[index])


def compute_white_level(peak: float) -> float:
    """Return the white level for data whose largest value is `peak`.

    It is the maximum of the smallest standard bit depth that fits, or a power of 2 outside their range.
    """
    if _MIN_STANDARD_PEAK <= peak <= _STANDARD_WHITE_LEVELS[-1]:
        return float(next(level for level in _STANDARD_WHITE_LEVELS if level >= peak))
    return 2.0 ** math.ceil(math.log2(max(peak, 1)))


def _select_white_level(peak: float, is_float: bool, dataset_white_level: float | None) -> float:
    """Return `dataset_white_level`, unless it is None or an image with this `peak` is clearly on another scale."""
    if dataset_white_level is None or peak > 2 * dataset_white_level:
        return compute_white_level(peak)
    return 1.0 if is_float and peak <= 1 and dataset_white_level >= _STANDARD_WHITE_LEVELS[0] else dataset_white_level


def _scale_to_8_bits(values: NDArray[np.float32], white_level: float, is_inverted: bool = False) -> Image.Image:
    """Map `values` from 0 to `white_level` onto 0 to 255."""
    scaled = (values * (255 / white_level)).round().clip(max=255).astype(np.uint8)
    return Image.fromarray(255 - scaled if is_inverted else scaled)


def remove_transparency(image: Image.Image) -> Image.Image:
    """Return the 8-bit `image` over a white background, in RGB, CMYK or grayscale."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")


def convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Convert `image` from the ICC `profile` to sRGB. A corrupt or mismatched profile is ignored, as in viewers."""
    transform = _build_color_transform(profile, image.mode) if profile else None
    return transform.apply(image) if transform else image.convert("RGB")


@lru_cache(maxsize=16)
def _build_color_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    with suppress(ImageCms.PyCMSError):
        # The pixel cache of a transform is not thread-safe.
        srgb, flags = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE
        return ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB", flags=flags)
    return None
