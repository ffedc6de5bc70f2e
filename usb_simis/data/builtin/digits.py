"""scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak, 1998), which need no download."""

import numpy as np

from ...registry import register_dataset
from ...settings.schema import Settings
from ..source import Part, Source

TEST_IMAGES_PER_CLASS = 30


@register_dataset("digits")
def load_digits_source(_: Settings) -> Source:
    """Return the 8x8 digits, with the last images of each class as the test set. The settings are not used."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (digits.images * (255 / 16)).round().astype(np.uint8)
    is_test = np.zeros(len(images), dtype=bool)
    for label in digits.target_names:
        is_test[np.flatnonzero(digits.target == label)[-TEST_IMAGES_PER_CLASS:]] = True
    return Source(
        classes=[str(label) for label in digits.target_names],
        train=Part(images[~is_test], digits.target[~is_test]),
        test=Part(images[is_test], digits.target[is_test]),
    )
