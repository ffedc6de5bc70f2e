import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from usb_simis.augmentation.dihedral import apply_dihedral_transform
from usb_simis.frozen.symmetry_detection import assign_symmetry_folds, detect_symmetry

ARROW = np.array([(-1, -0.2), (0.2, -0.2), (0.2, -0.6), (1, 0), (0.2, 0.6), (0.2, 0.2), (-1, 0.2)])


def generate_arrows(angles, class_size=10):
    generator, images = np.random.default_rng(0), []
    for angle in np.radians(np.repeat(angles, class_size) + generator.uniform(-10, 10, class_size * len(angles))):
        rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        corners = ARROW @ rotation * generator.uniform(28, 40) + 64 + generator.uniform(-12, 12, 2)
        image = Image.new("RGB", (128, 128), "white")
        ImageDraw.Draw(image).polygon([tuple(corner) for corner in corners], fill="black")
        images.append(np.array(image.resize((32, 32))))
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2), torch.arange(len(angles)).repeat_interleave(
        class_size
    )


def run_detection(pixels, labels, predict_classes):
    """Detect the symmetry with a stub backbone whose features encode `predict_classes(labels, transform_id)`."""
    noise = torch.randn(len(labels), 16, generator=torch.Generator().manual_seed(0))

    def embed_images(indices, transform_id):
        return noise[indices] + 9 * torch.eye(16)[predict_classes(labels[indices], transform_id)]

    return detect_symmetry(
        embed_images,
        pixels,
        labels,
        assign_symmetry_folds(labels, torch.arange(len(labels))),
        list("abcd")[: labels.max() + 1],
    )


def predict_first_class(labels, _):
    return labels * 0


@pytest.mark.parametrize(("angles", "allowed"), [([0, 180], {"flip", "none"}), ([90, 270], {"mirror", "none"})])
def test_opposite_arrows_are_detected_with_an_orientation_invariant_backbone(angles, allowed):
    result = run_detection(*generate_arrows(angles), predict_first_class)
    assert result.symmetry in allowed
    assert result.oriented_classes == {0, 1}
    assert any("exchanges 'a' and 'b'" in reason for reason in result.reasons)


def test_four_arrow_directions_allow_no_transform():
    assert run_detection(*generate_arrows([0, 90, 180, 270]), predict_first_class).symmetry == "none"


def test_distinguishable_classes_with_opposite_orientations_allow_every_transform():
    assert run_detection(*generate_arrows([0, 180]), lambda labels, _: labels) == ("all", (), frozenset())


def test_images_not_recognized_upside_down_allow_only_mirroring():
    pixels, labels = generate_arrows([90, 90, 90])
    pixels = torch.stack([apply_dihedral_transform(image, index % 2) for index, image in enumerate(pixels)])
    result = run_detection(pixels, labels, lambda labels, transform_id: labels if transform_id < 2 else labels * 0 + 5)
    assert (result.symmetry, result.oriented_classes) == ("mirror", frozenset())


def test_too_few_labels_allow_no_transform():
    assert run_detection(*generate_arrows([0, 180], class_size=2), lambda labels, _: labels).symmetry == "none"


def test_symmetry_folds_group_copies_and_never_hold_out_a_singleton_class():
    folds = assign_symmetry_folds(torch.tensor([0, 0, 0, 1, 1, 2]), torch.tensor([5, 6, 5, 7, 7, 8]))
    assert folds.tolist() == [0, 1, 0, -1, -1, -1]


def test_rotations_are_not_embedded_if_only_one_reflection_is_recognized():
    transform_ids = set()

    def predict_classes(labels, transform_id):
        transform_ids.add(transform_id)
        return labels if transform_id < 2 else labels * 0 + 5

    run_detection(*generate_arrows([90, 90, 90]), predict_classes)
    assert transform_ids == {0, 1, 2}
