from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps
from semilearn.datasets.augmentation import randaugment as usb
from torchvision.transforms import functional

from usb_simis.augmentation import operations, randaugment
from usb_simis.augmentation.dihedral import ROTATE_90, SYMMETRY_GROUPS, apply_dihedral_transform, invert_transform
from usb_simis.augmentation.resize import resize_images
from usb_simis.augmentation.transforms import RANDOM_VALUE_COUNT, View, rotate_by_right_angles

SIZE = 32
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def build_pil_affine(*matrix):
    return lambda image: image.transform(image.size, Image.AFFINE, matrix)


PIL_OPERATIONS = {
    "autocontrast": lambda _: ImageOps.autocontrast,
    "brightness": lambda magnitude: lambda image: ImageEnhance.Brightness(image).enhance(magnitude),
    "color": lambda magnitude: lambda image: ImageEnhance.Color(image).enhance(magnitude),
    "contrast": lambda magnitude: lambda image: ImageEnhance.Contrast(image).enhance(magnitude),
    "equalize": lambda _: ImageOps.equalize,
    "posterize": lambda magnitude: lambda image: ImageOps.posterize(image, int(magnitude)),
    "sharpness": lambda magnitude: lambda image: ImageEnhance.Sharpness(image).enhance(magnitude),
    "solarize": lambda magnitude: lambda image: ImageOps.solarize(image, magnitude),
    "identity": lambda _: lambda image: image,
    "rotate": lambda magnitude: lambda image: image.rotate(magnitude),
    "shear_x": lambda magnitude: build_pil_affine(1, magnitude, 0, 0, 1, 0),
    "shear_y": lambda magnitude: build_pil_affine(1, 0, 0, magnitude, 1, 0),
    "translate_x": lambda magnitude: build_pil_affine(1, 0, magnitude * SIZE, 0, 1, 0),
    "translate_y": lambda magnitude: build_pil_affine(1, 0, 0, 0, 1, magnitude * SIZE),
}


def generate_images(count=24):
    generator = np.random.default_rng(0)
    low = generator.integers(0, 120, (count, 1, 1, 3))
    images = generator.integers(low, low + generator.integers(1, 137, low.shape), (count, SIZE, SIZE, 3))
    images[0] = 77  # A constant image is a special case of several operations.
    return images.astype(np.uint8)


def convert_to_nchw(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()


def test_operations_and_magnitude_ranges_match_usb():
    expected = {operation.__name__.lower(): (low, high) for operation, low, high in usb.augment_list()}
    assert {name.replace("_", ""): limits for name, limits in randaugment.MAGNITUDE_RANGES.items()} == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", randaugment.OPERATION_NAMES)
def test_operation_matches_pil(name, device):
    images = generate_images()
    magnitudes = np.random.default_rng(1).uniform(*randaugment.MAGNITUDE_RANGES[name], len(images))
    operation_indices = np.full(len(images), randaugment.OPERATION_NAMES.index(name))
    actual = randaugment.apply_operations(convert_to_nchw(images).to(device), operation_indices, magnitudes).cpu()
    expected = np.stack(
        [
            PIL_OPERATIONS[name](magnitude)(Image.fromarray(image))
            for image, magnitude in zip(images, magnitudes, strict=True)
        ]
    )
    error = (actual.int() - convert_to_nchw(expected)).abs()
    if randaugment.OPERATION_NAMES.index(name) > randaugment.IDENTITY_INDEX:
        assert (error > 0).float().mean() < 0.002  # PIL works in fixed point, so a few pixels take a neighbor's value.
    else:
        assert error.max() <= 1
        assert error.float().mean() < 0.02


def test_batched_randaugment_equals_single_image_randaugment():
    images, random_values = (
        convert_to_nchw(generate_images()),
        np.random.default_rng(2).random((24, randaugment.RANDOM_VALUE_COUNT)),
    )
    expected = [
        randaugment.apply_randaugment(image[None], values[None])
        for image, values in zip(images, random_values, strict=True)
    ]
    assert torch.equal(randaugment.apply_randaugment(images, random_values), torch.cat(expected))


def test_cutout_matches_usb():
    images, random_values = generate_images(), np.random.default_rng(3).random((24, 3))
    actual = operations.apply_cutout(
        convert_to_nchw(images), torch.from_numpy(randaugment.compute_cutout_boxes(random_values, SIZE, SIZE))
    )
    for image, (side, *center), result in zip(images, random_values, actual, strict=True):
        with mock.patch("numpy.random.uniform", side_effect=[SIZE + (1 - SIZE) * u for u in center]):
            expected = usb.Cutout(Image.fromarray(image), side / 2)
        assert np.array_equal(result.permute(1, 2, 0), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_weak_view_matches_torchvision(device):
    images, random_values = generate_images(), np.random.default_rng(4).random((24, RANDOM_VALUE_COUNT))
    view = View("weak", (0.4, 0.5, 0.6), (0.2, 0.3, 0.4), padding=4, symmetry="mirror")
    actual = view.normalize(view.augment(torch.from_numpy(images).to(device), random_values)).cpu()
    for image, (y, x, flip), result in zip(images, random_values[:, :3], actual, strict=True):
        padded = functional.pad(Image.fromarray(image), 4, padding_mode="reflect")
        cropped = functional.crop(padded, int(y * 9), int(x * 9), SIZE, SIZE)
        expected = functional.to_tensor(functional.hflip(cropped) if flip < 0.5 else cropped)
        torch.testing.assert_close(result, functional.normalize(expected, view.mean, view.std))


def test_equal_images_get_independent_random_values():
    views = View("strong", (0, 0, 0), (1, 1, 1), padding=4).transform_batch(generate_images()[[1] * 128])
    assert len(views.unique(dim=0)) == 128


def test_right_angle_rotations_match_usb_rotation_task():
    images = torch.rand(4, 3, 8, 8)
    expected = [functional.rotate(image, 90 * k) for k, image in enumerate(images)]
    assert torch.equal(rotate_by_right_angles(images, torch.arange(4)), torch.stack(expected))


@pytest.mark.parametrize("symmetry", SYMMETRY_GROUPS)
def test_weak_view_samples_exactly_the_transforms_of_its_group(symmetry):
    group = SYMMETRY_GROUPS[symmetry]
    image = torch.arange(48, dtype=torch.uint8).view(1, 4, 4, 3)
    random_values = np.zeros((len(group), RANDOM_VALUE_COUNT))
    random_values[:, 2] = (np.arange(len(group)) + 0.5) / len(group)
    views = View("weak", (0,) * 3, (1,) * 3, symmetry=symmetry).augment(
        image.repeat(len(group), 1, 1, 1), random_values
    )
    assert torch.equal(
        views,
        torch.cat([apply_dihedral_transform(image.permute(0, 3, 1, 2), transform_id) for transform_id in group[::-1]]),
    )
    orbit = {apply_dihedral_transform(image[..., 0], transform_id).numpy().tobytes() for transform_id in group}
    assert {
        apply_dihedral_transform(apply_dihedral_transform(image[..., 0], a), b).numpy().tobytes()
        for a in group
        for b in group
    } == orbit


def test_inverse_transform_restores_the_image():
    image = torch.arange(9).view(3, 3)
    assert all(
        torch.equal(
            apply_dihedral_transform(apply_dihedral_transform(image, transform_id), invert_transform(transform_id)),
            image,
        )
        for transform_id in range(8)
    )
    assert apply_dihedral_transform(image, ROTATE_90).tolist() == np.rot90(image).tolist()


def test_resize_matches_pil_and_is_independent_of_the_batch():
    images = torch.from_numpy(generate_images()).permute(0, 3, 1, 2)
    resized = resize_images(images, 12)
    expected = np.array(Image.fromarray(generate_images()[3]).resize((12, 12), Image.Resampling.BILINEAR))
    assert np.abs(resized[3].permute(1, 2, 0).numpy() - expected).max() <= 1
    assert torch.equal(resize_images(images[3:4], 12)[0], resized[3])
