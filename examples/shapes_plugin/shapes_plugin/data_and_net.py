"""A dataset and a net."""

import numpy as np
from torch import nn

from usb_simis import register_dataset, register_net
from usb_simis.data import Part, Source
from usb_simis.nets import Classifier
from usb_simis.settings.schema import Settings


def generate_shapes(counts: list[int], rng: np.random.Generator) -> Part:
    """Return `counts` images of a row, a column and a cross, with noise from `rng`."""
    labels = np.repeat(range(3), counts)
    images = rng.integers(0, 80, (len(labels), 16, 16), dtype=np.uint8)
    images[labels != 1, 6:10, :] = 255
    images[labels != 0, :, 6:10] = 255
    return Part(images, labels)


@register_dataset("shapes")
def build_shapes_source(settings: Settings) -> Source:
    """Return a long-tailed dataset for the seed of `settings`."""
    rng = np.random.default_rng(settings.seed)
    return Source(
        classes=["row", "column", "cross"],
        train=generate_shapes([30, 10, 3], rng),
        unlabeled=generate_shapes([50, 50, 50], rng),
        test=generate_shapes([20, 20, 20], rng),
    )


@register_net("tiny_cnn")
def build_tiny_cnn(num_classes: int) -> Classifier:
    """Return a net with one convolution and `num_classes` outputs."""
    layers = [nn.Conv2d(3, 16, 5), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
    return Classifier(nn.Sequential(*layers), num_features=64, num_classes=num_classes)
