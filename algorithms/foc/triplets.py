"""Samples the images of FOC's batches, as a pure function of a random generator."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Indices = NDArray[np.int64]


class Triplets(NamedTuple):
    """Indices into the labeled set: each `anchor`, an image of the `same_class`, and one of an `other_class`."""

    anchor: Indices
    same_class: Indices
    other_class: Indices


class TripletSampler:
    """Samples triplets from a labeled set with `labels`."""

    def __init__(self, labels: Indices) -> None:
        self.labels, self.order = labels, np.argsort(labels, kind="stable")
        self.class_sizes = np.bincount(labels)
        self.class_starts = np.cumsum(self.class_sizes) - self.class_sizes

    def sample_triplets(self, count: int, repeat: int, is_balanced: bool, rng: np.random.Generator) -> Triplets:
        """Sample `count` anchors from `rng`, uniformly over the classes if `is_balanced`, each `repeat` times.

        Each repeat has new partners. The only image of a class is its own partner.
        """
        if is_balanced:
            classes = rng.choice(np.flatnonzero(self.class_sizes), count)
            anchors = self.class_starts[classes] + rng.integers(self.class_sizes[classes])
        else:
            anchors = sample_uniformly(len(self.labels), count, rng)
        anchors = np.tile(anchors, repeat)
        classes = self.labels[self.order[anchors]]
        start, size = self.class_starts[classes], self.class_sizes[classes]
        same = start + (anchors - start + 1 + rng.integers((size - 1).clip(1))) % size
        other = (start + size + rng.integers((len(self.labels) - size).clip(1))) % len(self.labels)
        return Triplets(self.order[anchors], self.order[same], self.order[other])


def sample_uniformly(size: int, count: int, rng: np.random.Generator) -> Indices:
    """Sample `count` indices below `size` from `rng`, with replacement only if there are too few."""
    return rng.choice(size, count, replace=count > size)
