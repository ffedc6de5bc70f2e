"""The dihedral group: the eight rotations and reflections of a square.

A transform ID is a bit mask. `TRANSPOSE` applies first, then `FLIP` (vertical) and `MIRROR` (horizontal). The feature
cache stores these IDs.
"""

from torch import Tensor

from ..settings.schema import Symmetry

IDENTITY, MIRROR, FLIP, ROTATE_180, TRANSPOSE, ROTATE_270, ROTATE_90, ANTI_TRANSPOSE = range(8)

SYMMETRY_GROUPS: dict[Symmetry, tuple[int, ...]] = {
    "none": (IDENTITY,),
    "mirror": (IDENTITY, MIRROR),
    "flip": (IDENTITY, FLIP),
    "half": (IDENTITY, ROTATE_180),
    "flips": (IDENTITY, MIRROR, FLIP, ROTATE_180),
    "rotations": (IDENTITY, ROTATE_180, ROTATE_270, ROTATE_90),
    "all": tuple(range(8)),
}


def apply_dihedral_transform(images: Tensor, transform_id: int) -> Tensor:
    """Apply the transform `transform_id` to the last two axes of `images`."""
    images = images.transpose(-1, -2) if transform_id & TRANSPOSE else images
    axes = [axis for axis, bit in ((-1, MIRROR), (-2, FLIP)) if transform_id & bit]
    return images.flip(axes) if axes else images


def invert_transform(transform_id: int) -> int:
    """Return the ID of the inverse of `transform_id`."""
    return {ROTATE_270: ROTATE_90, ROTATE_90: ROTATE_270}.get(transform_id, transform_id)
