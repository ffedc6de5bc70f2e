import colorsys

import numpy as np
import pytest
import torch
from scipy import ndimage

from usb_simis.augmentation import jitter
from usb_simis.nets.sobel import compute_sobel_edges

IMAGES = torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def build_random_values(first_image_overrides):
    """Return 0.5, at which only the cutout changes an image, except in the columns that the first image overrides."""
    values = np.full((2, 9), 0.5)
    for column, value in first_image_overrides.items():
        values[0, column] = value
    return values


def test_jitter_color_matches_colorsys_and_is_independent_for_each_image():
    actual = jitter.jitter_color(IMAGES, build_random_values({0: 1, 1: 0, 2: 1}))
    for pixel, result in zip(IMAGES[0].flatten(1).T.tolist(), actual[0].flatten(1).T.tolist(), strict=True):
        hue, saturation, value = colorsys.rgb_to_hsv(*(channel / 255 for channel in pixel))
        expected = colorsys.hsv_to_rgb((hue + 30 / 255) % 1, max(0, saturation - 100 / 255), value)
        assert result == pytest.approx([255 * channel**1.4 for channel in expected], abs=0.51)
    assert torch.equal(actual[1], IMAGES[1])


def test_jitter_affine_cuts_out_a_square_and_rotates_by_20_degrees():
    expected = IMAGES.clone()
    expected[..., 4:12, 4:12] = 0
    rotated, unrotated = jitter.jitter_affine(IMAGES, build_random_values({7: 1}))
    assert torch.equal(unrotated, expected[1])
    expected_rotated = ndimage.rotate(expected[0].double(), 20, (1, 2), reshape=False, order=1, mode="grid-constant")
    np.testing.assert_allclose(rotated, expected_rotated, atol=0.51)


def test_sobel_edges_match_scipy():
    gray = IMAGES[0].float().mean(0)
    expected = [ndimage.sobel(gray, axis, mode="nearest") / 4 for axis in (1, 0)]
    np.testing.assert_allclose(compute_sobel_edges(IMAGES.float())[0], expected, atol=1e-3)
