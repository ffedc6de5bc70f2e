"""SYN-CE, from the supplement of the FOC paper: circles and ellipses in three colors, and their interpolations."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...registry import register_dataset
from ...settings.schema import Settings
from ..source import Part, Source

CLASSES = [f"{color} {shape}" for shape in ("circle", "ellipse") for color in ("red", "green", "blue")]
IMAGE_SIZE = 32
CERTAIN_COUNT, FUZZY_COUNT = 1800, 4200
_PRIMARY_HUES = np.array([0, 120, 240])
_RADIUS_RANGE = (6, 12)


def _compute_hue_distances(hue: ArrayLike) -> NDArray[np.float64]:
    """Return the (..., 3) angles in degrees from `hue` to red, green and blue."""
    distances: NDArray[np.float64] = np.abs((np.asarray(hue)[..., None] - _PRIMARY_HUES + 180) % 360 - 180)
    return distances


def compute_soft_labels(hue: ArrayLike, axis_ratio: ArrayLike) -> NDArray[np.float64]:
    """Return the (..., 6) class probabilities for `hue` in degrees and `axis_ratio` from 1 (circle) to 2 (ellipse)."""
    color_weights = (1 - _compute_hue_distances(hue) / 120).clip(0)
    ellipse_weight = np.asarray(axis_ratio)[..., None] - 1
    return np.concatenate([(1 - ellipse_weight) * color_weights, ellipse_weight * color_weights], axis=-1)


def render_shapes(
    hue: NDArray[np.float64], axis_ratio: NDArray[np.floating], rng: np.random.Generator
) -> NDArray[np.uint8]:
    """Return (N, 32, 32, 3) images of antialiased ellipses with the (N,) `hue` and `axis_ratio`.

    `rng` samples the radius, angle and center of each ellipse, which lies entirely inside its image.
    """
    shape = (len(hue), 1, 1)
    radius, angle = rng.uniform(*_RADIUS_RANGE, shape), rng.uniform(0, np.pi, shape)
    y, x = (axis + 0.5 - rng.uniform(radius, IMAGE_SIZE - radius) for axis in np.ogrid[:IMAGE_SIZE, :IMAGE_SIZE])
    major, minor = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    alpha = (radius + 0.5 - np.hypot(major, minor * axis_ratio.reshape(shape))).clip(0, 1).astype(np.float32)
    color = (255 * (2 - _compute_hue_distances(hue) / 60).clip(0, 1)).astype(np.float32)
    images: NDArray[np.uint8] = (alpha[..., None] * color[:, None, None]).round().astype(np.uint8)
    return images


@register_dataset("syn_ce")
def generate_syn_ce_source(settings: Settings) -> Source:
    """Generate the images for `settings.seed`.

    Certain images are labeled and fuzzy ones are not. Every fifth image of both types is in the test set.
    """
    rng, certain_labels = np.random.default_rng([settings.seed, IMAGE_SIZE]), np.arange(CERTAIN_COUNT) % len(CLASSES)
    hue = np.concatenate([_PRIMARY_HUES[certain_labels % 3], rng.uniform(0, 360, FUZZY_COUNT)])
    axis_ratio = np.concatenate([1.0 + certain_labels // 3, rng.uniform(1, 2, FUZZY_COUNT)])
    images, soft_labels = render_shapes(hue, axis_ratio, rng), compute_soft_labels(hue, axis_ratio)
    is_test, is_certain = np.arange(len(hue)) % 5 == 0, np.arange(len(hue)) < CERTAIN_COUNT

    def build_part(mask: NDArray[np.bool_]) -> Part:
        return Part(images[mask], soft_labels[mask].argmax(1), soft_labels[mask])

    train, unlabeled = build_part(is_certain & ~is_test), build_part(~is_certain & ~is_test)
    return Source(CLASSES, train, unlabeled, test=build_part(is_test))
