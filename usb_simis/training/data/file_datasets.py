"""Gives USB's datasets of image files batched views."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...augmentation.resized_crop import CropView
from ...data.dataset import ImageDataset
from ...data.decoding import ResizeSpec
from ...data.lazy_store import LazyStore
from ...data.store import StoreSubset
from ...runs.model_file import Preprocessing
from ...settings.schema import Settings
from ...threads import get_thread_count
from ..types import ArrayDataset, StateDict

FILE_DATASET_NAMES = ("food101", "imagenet", "imagenet127", "semi_aves", "semi_aves_out")
_WORKERS_PER_SETTING = 3  # USB starts `num_workers` for the labeled loader, and twice that for the unlabeled one.


def convert_file_datasets(
    datasets: Mapping[str, ArrayDataset], preprocessing: Preprocessing, settings: Settings
) -> StateDict:
    """Return USB's `datasets` of paths as batched ones, sized by `preprocessing`, with the workers of `settings`.

    As in USB, training images are stretched to a square, and evaluation images are cropped to one.
    """
    view = CropView("unaugmented", preprocessing.mean, preprocessing.std, symmetry="mirror", size=preprocessing.size)
    weak_view, strong_view = replace(view, strength="weak"), replace(view, strength="strong")
    worker_count = max(get_thread_count(), _WORKERS_PER_SETTING * settings.num_workers)
    converted: StateDict = {"test": None}
    for names, resize_spec, transform in (
        (["train_lb", "train_ulb"], ResizeSpec(preprocessing.resize, "stretch"), weak_view),
        (["eval"], ResizeSpec(preprocessing.resize, "crop"), view),
    ):
        paths = list(dict.fromkeys(path for name in names for path in datasets[name].data))
        store = LazyStore(paths, resize_spec, worker_count)
        index_by_path = {path: index for index, path in enumerate(paths)}
        for name in names:
            dataset = datasets[name]
            images = StoreSubset(store, [index_by_path[path] for path in dataset.data])
            labels = np.asarray(dataset.targets, dtype=np.int64)
            converted[name] = ImageDataset(dataset.alg, images, labels, transform, strong_view, dataset.is_ulb)
    return converted
