"""A dataset over an image store, whose items have the keys that USB's algorithms take."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from ..augmentation.transforms import View, rotate_by_right_angles
from ..settings.traits import UnlabeledViews, get_builtin_traits
from .store import StoreSubset

type Batch = dict[str, torch.Tensor]

# The batch keys of the weak views, and of the strong ones. Their order determines each view's random values.
_UNLABELED_VIEW_KEYS: dict[UnlabeledViews, tuple[list[str], list[str]]] = {
    "none": ([], []),
    "weak": (["x_ulb_w"], []),
    "two_weak": (["x_ulb_w", "x_ulb_s"], []),
    "weak_and_strong": (["x_ulb_w"], ["x_ulb_s"]),
    "two_strong": (["x_ulb_w"], ["x_ulb_s_0", "x_ulb_s_1"]),
    "two_strong_and_rotation": (["x_ulb_w"], ["x_ulb_s_0", "x_ulb_s_1"]),
}


class ImageDataset(Dataset[Batch]):
    """A dataset with the attribute names of USB's `BasicDataset`, because USB's algorithms copy it and assign them.

    Args:
        alg: The algorithm name whose built-in traits select the views. An unknown name gets a weak and a strong one.
        data: The N images.
        targets: Their (N,) class indices.
        transform: The weak view.
        strong_transform: The strong view.
        is_ulb: True to return unlabeled items.
    """

    def __init__(
        self,
        alg: str,
        data: StoreSubset,
        targets: NDArray[np.int64],
        transform: View,
        strong_transform: View,
        is_ulb: bool,
    ) -> None:
        self.alg, self.data, self.targets, self.is_ulb = alg, data, targets, is_ulb
        self.transform, self.strong_transform = transform, strong_transform

    def __len__(self) -> int:
        return len(self.data)

    def get_views(self) -> dict[str, View]:
        """Return the view for each image key of a batch."""
        traits = get_builtin_traits(self.alg)
        if self.is_ulb:
            weak_keys, strong_keys = _UNLABELED_VIEW_KEYS[traits.unlabeled_views]
        else:
            weak_keys, strong_keys = ["x_lb"], ["x_lb_s"] if traits.uses_strong_labeled_view else []
        return dict.fromkeys(weak_keys, self.transform) | dict.fromkeys(strong_keys, self.strong_transform)

    def build_batch(self, indices: torch.Tensor, labels: torch.Tensor, rotations: torch.Tensor, images: Batch) -> Batch:
        """Return the batch of the (B,) dataset `indices`, given their `labels` and the `images` of each view.

        `rotations` has a random number of right angles, 0 to 3, per image, for ReMixMatch's rotation task.
        """
        if not self.is_ulb:
            return {"idx_lb": indices, "y_lb": labels, **images}
        batch = {"idx_ulb": indices, **images}
        if get_builtin_traits(self.alg).unlabeled_views == "two_strong_and_rotation":
            batch |= {"x_ulb_s_0_rot": rotate_by_right_angles(images["x_ulb_s_0"], rotations), "rot_v": rotations}
        return batch

    def __getitems__(self, indices: Sequence[int]) -> list[Batch]:
        """Return the items at `indices`. torch's DataLoader calls this once per batch, so augmentation is batched."""
        index_array = np.asarray(indices)
        pixels = np.asarray(self.data[index_array])
        images = {key: view.transform_batch(pixels) for key, view in self.get_views().items()}
        labels = torch.as_tensor(np.asarray(self.targets)[index_array])
        batch = self.build_batch(torch.as_tensor(index_array), labels, torch.randint(4, index_array.shape), images)
        if isinstance(self.data, StoreSubset) and not self.is_ulb:  # USB may have replaced `data` with an array.
            batch["row"] = torch.from_numpy(self.data.indices[index_array])
        return [{key: values[index] for key, values in batch.items()} for index in range(len(index_array))]

    def __getitem__(self, index: int) -> Batch:
        return self.__getitems__([index])[0]
