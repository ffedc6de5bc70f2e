"""The ring plot of FOC's supplement: each class has an arc, and an image lies between the classes of its votes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_RADIUS = 300
_ARC_THICKNESS = 0.14  # As a fraction of the radius.
_ARC_LENGTH = 0.8  # As a fraction of a class's sector.


@dataclass(frozen=True)
class RingPlot:
    """A ring of `radius` pixels, with dots of `dot_size` pixels.

    `paths` has one SVG path of dots for each cluster, which a browser draws far faster than a circle for each image.
    `class_angles` are (class name, degrees) pairs.
    """

    radius: int
    dot_size: int
    paths: dict[int, str]
    class_angles: list[tuple[str, float]]


def compute_ring_coordinates(votes: NDArray[np.float32]) -> NDArray[np.complex128]:
    """Return a point in the unit disc for each row of (N, K) `votes`.

    It is the mean of one random point on each class's arc, weighted by the votes.
    """
    rng, num_classes = np.random.default_rng(0), votes.shape[1]
    centers = votes / votes.sum(1, keepdims=True) @ _compute_class_directions(num_classes)
    angle_offsets = _ARC_LENGTH * rng.uniform(-np.pi, np.pi, len(votes)) / num_classes
    return np.asarray(centers * np.exp(1j * angle_offsets) * rng.uniform(1 - _ARC_THICKNESS, 1, len(votes)))


def _compute_class_directions(num_classes: int) -> NDArray[np.complex128]:
    return np.asarray(np.exp(2j * np.pi * np.arange(num_classes) / num_classes))


def build_ring_plot(votes: NDArray[np.float32], clusters: NDArray[np.int64], classes: Sequence[str]) -> RingPlot:
    """Return the plot of N images, which have (N, K) `votes` for the K `classes` and are in (N,) `clusters`."""
    dots: dict[int, list[str]] = defaultdict(list)
    for cluster, point in zip(clusters.tolist(), (_RADIUS * compute_ring_coordinates(votes)).tolist(), strict=True):
        dots[cluster].append(f"M{point.real:.0f} {point.imag:.0f}h0")
    angles = np.angle(_compute_class_directions(len(classes)), deg=True).round(1).tolist()
    return RingPlot(
        radius=_RADIUS,
        dot_size=5 if len(votes) < 10_000 else 3,
        paths={cluster: "".join(dots[cluster]) for cluster in sorted(dots)},
        class_angles=list(zip(classes, angles, strict=True)),
    )
