import numpy as np
import torch
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop

from usb_simis.augmentation.resized_crop import CropView, _resize_boxes, sample_crop_boxes

IMAGE = torch.arange(36, dtype=torch.uint8).view(1, 6, 6, 1).expand(-1, -1, -1, 3)


def crop_image(strength, random_values):
    return CropView(strength, (0, 0, 0), (1, 1, 1), size=2).augment(IMAGE, np.array([random_values]))[0, 0].tolist()


def test_crops_match_hand_computed_windows():
    assert crop_image("unaugmented", [0.9] * 3) == [[14, 15], [20, 21]]
    assert crop_image("weak", [0, 0.99, 0.9]) == [[4, 5], [10, 11]]
    assert crop_image("weak", [0.99, 0.2, 0.1]) == [[26, 25], [32, 31]]


def test_box_is_resized_bilinearly():
    boxes = np.array([[0, 1 / 3, 1 / 3, 2 / 3]] * 2)  # Rows 0 and 1, and the means of columns 2, 3 and 4, 5.
    images = (2 * IMAGE).permute(0, 3, 1, 2).expand(2, -1, -1, -1)
    assert _resize_boxes(images, boxes, np.array([False, True]), 2)[:, 0].tolist() == [
        [[5, 9], [17, 21]],
        [[9, 5], [21, 17]],
    ]


def test_boxes_have_the_distribution_of_random_resized_crop():
    torch.manual_seed(0)
    image = torch.empty(1, 2000, 2000)
    expected = np.array([RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)]) / 2000
    actual = sample_crop_boxes(np.random.default_rng(0).random((3000, 2)))
    assert (ks_2samp(actual, expected).pvalue > 0.01).all()
    assert (actual[:, :2] + actual[:, 2:]).max() <= 1
