"""Builds a managed run's datasets, and records what the run's outputs need to know about them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from semilearn import BasicDataset
from semilearn.datasets.augmentation import RandAugment
from torchvision import transforms
from torchvision.transforms import functional

from ...augmentation.dihedral import SYMMETRY_GROUPS, apply_dihedral_transform
from ...augmentation.transforms import FeatureView, View
from ...data import Source
from ...data.cache_directory import MAX_CACHE_BYTES
from ...data.dataset import ImageDataset
from ...data.decoding import ResizeSpec
from ...data.source import describe_issues
from ...data.splitting import CHECK_SIZE, Indices, Split, decode_source, split_dataset
from ...data.store import Store, StoreSubset, resize_stored_images
from ...errors import InputError, build_unknown_name_error
from ...frozen.prototype_model import FrozenModel, load_backbone
from ...nets.acceleration import keep_freed_memory
from ...nets.factory import build_net, get_normalization, is_plugin_net
from ...registry import DATASETS
from ...runs.model_file import Preprocessing
from ...settings.schema import Settings, Symmetry
from ...settings.traits import get_dataset_alg
from ...threads import adapt_spin_waiting
from ..types import EvaluationSplit, UsbDataset
from . import usb_datasets
from .file_datasets import FILE_DATASET_NAMES, convert_file_datasets
from .sources import SourceReader

logger = logging.getLogger(__name__)

_MAX_RESIZED_BYTES, _SIZE_SAMPLE_COUNT = 2**28, 64


@dataclass(frozen=True)
class RunData:
    """A run's data.

    Attributes:
        datasets: USB's `train_lb`, `train_ulb`, `eval` and `test`. Any but the first may be None.
        classes: The class names.
        evaluation_split: What `eval` is: `val`, which selects the saved model, or `test`, which must not.
        items_by_split: The names or indices that split.json lists.
        preprocessing: How an image becomes the net's input, or None for text, audio and a user's loaders.
        split: The indices into the image store, or None if the items are not in one.
        frozen: The frozen model, if the run has one.
    """

    datasets: dict[str, Any]
    classes: list[str]
    evaluation_split: EvaluationSplit
    items_by_split: dict[str, Sequence[str] | Sequence[int]] = field(default_factory=dict)
    preprocessing: Preprocessing | None = None
    split: Split | None = None
    frozen: FrozenModel | None = None

    @property
    def has_unlabeled_items(self) -> bool:
        """Whether the unlabeled set has anything but the labeled items."""
        return self.split is None or bool(len(self.split.unlabeled_only))


def check_dataset_name(name: str) -> None:
    """Raise InputError unless `name` is a registered dataset or one of USB's."""
    if name not in DATASETS and name not in usb_datasets.NAMES:
        raise build_unknown_name_error("dataset", name, [*DATASETS, *usb_datasets.NAMES])


def load_data(settings: Settings, source_reader: SourceReader) -> RunData | None:
    """Return the data of `settings`, read through `source_reader`. As in USB, an unknown dataset gives None."""
    adapt_spin_waiting()
    if settings.dataset in DATASETS:
        return _load_source(source_reader.read_source(settings), settings)
    if settings.dataset not in usb_datasets.NAMES:
        return None
    datasets, items_by_split = usb_datasets.load_datasets(settings)
    classes = [str(label) for label in range(settings.num_classes or 0)]
    if settings.freeze_backbone or settings.frozen_net:
        data = _load_source(usb_datasets.convert_to_source(datasets, classes), settings)
        return replace(data, items_by_split=items_by_split)
    preprocessing = usb_datasets.infer_preprocessing(datasets["eval"], settings.img_size)
    if settings.fast and settings.dataset in usb_datasets.ARRAY_DATASET_NAMES and preprocessing:
        split = usb_datasets.convert_to_split(datasets, classes, settings.img_size)
        datasets = _build_datasets(split, _build_unaugmented_view(preprocessing, settings), settings)
    elif settings.fast and settings.dataset in FILE_DATASET_NAMES and preprocessing:
        datasets = convert_file_datasets(datasets, preprocessing, settings)
    return RunData(datasets, classes, "test" if datasets["test"] is None else "val", items_by_split, preprocessing)


def build_placeholder_data(settings: Settings) -> RunData:
    """Return one blank image per class of `settings`, for an algorithm that gets its loaders from `Trainer.fit`."""
    if settings.freeze_backbone or settings.frozen_net:
        raise InputError("a frozen backbone cannot read your own loaders; use dataset: folder, or a registered one")
    labels = np.arange(settings.num_classes or 0)
    store, classes = Store(np.zeros((len(labels), 8, 8, 3), dtype=np.uint8)), [str(label) for label in labels]
    split = Split(classes, store, labels, [], labels, labels, labels[:0], labels[:0], [])
    view = _build_unaugmented_view(Preprocessing(size=8, resize=8, fit="crop", mean=(0, 0, 0), std=(1, 1, 1)), settings)
    return RunData(_build_datasets(split, view, settings), classes, "test")


def _load_source(source: Source, settings: Settings) -> RunData:
    mean, std = get_normalization(settings.net)
    # The weights load before the images are decoded, so that a failed download is reported at once.
    backbone = load_backbone(settings) if settings.freeze_backbone or settings.frozen_net else None
    if settings.frozen_net and settings.use_pretrain and is_plugin_net(settings.net):
        build_net(settings.net, 2, True, settings.pretrain_path, settings.img_size)
    resize_spec = ResizeSpec.from_settings(max(settings.img_size, backbone.size if backbone else 0), settings)
    if backbone and settings.feature_version > 1 and _should_store_full_size(source, resize_spec.size, settings):
        split = decode_source(source, resize_spec)
    elif settings.freeze_backbone:
        split = decode_source(source, resize_spec._replace(size=CHECK_SIZE))
    else:
        split = decode_source(source, resize_spec, settings.img_size)
    resize_spec = resize_spec._replace(white_level=split.white_level)
    if settings.dataset in DATASETS:
        split = split_dataset(split, settings)
    if settings.traits.uses_hidden_labels:
        split = replace(split, labeled=np.union1d(split.labeled, split.unlabeled[split.labels[split.unlabeled] >= 0]))

    frozen = None
    if backbone is not None:
        if split.problems:
            example = describe_issues(split.problems)[0]
            logger.warning("%d files have problems, such as %s", len(split.problems), example)
        if settings.fast:
            keep_freed_memory()
        frozen = FrozenModel(backbone, split, resize_spec, settings)
        settings = settings.model_copy(update={"symmetry": frozen.symmetry_result.symmetry})
        if settings.freeze_backbone:
            split = replace(split, store=frozen.build_feature_store())
        elif split.store.item_shape[0] != settings.img_size:
            pixels = resize_stored_images(split.store, np.arange(len(split.labels)), settings.img_size)
            split = replace(split, store=Store(pixels))
    input_spec = resize_spec._replace(size=settings.img_size)
    preprocessing = Preprocessing(**input_spec._asdict(), resize=resize_spec.size, mean=mean, std=std)
    return RunData(
        _build_datasets(split, _build_unaugmented_view(preprocessing, settings), settings),
        split.classes,
        "val" if len(split.val) else "test",
        {name: [split.names[index] for index in getattr(split, name)] for name in split.indices_by_split},
        preprocessing,
        split,
        frozen,
    )


def _should_store_full_size(source: Source, size: int, settings: Settings) -> bool:
    """Return whether to store the images at the backbone's `size`, so that embedding does not decode them again.

    That is faster if the files are larger than the stored images, as photographs are.
    """
    images = [image for part in source.parts.values() for image in part.images]
    resized_bytes = 0 if settings.freeze_backbone else len(images) * 3 * settings.img_size**2
    if len(images) * 3 * size**2 > MAX_CACHE_BYTES // 4 or resized_bytes > _MAX_RESIZED_BYTES:
        return False
    paths = [image for image in images[:: 1 + len(images) // _SIZE_SAMPLE_COUNT] if isinstance(image, str | Path)]
    file_bytes = sum(path.stat().st_size for path in map(Path, paths) if path.is_file())
    return file_bytes > len(paths) * 3 * size**2


def build_stored_dataset(data: RunData, settings: Settings, indices: Indices) -> ImageDataset:
    """Return the unaugmented images at `indices` of the store of `data`, which was loaded with `settings`."""
    assert data.split is not None and data.preprocessing is not None
    view, images = _build_unaugmented_view(data.preprocessing, settings), StoreSubset(data.split.store, indices)
    return ImageDataset(settings.algorithm, images, data.split.labels[indices], view, view, False)


def _build_unaugmented_view(preprocessing: Preprocessing, settings: Settings) -> View:
    assert settings.symmetry is not None and settings.symmetry != "auto"
    view_class = FeatureView if settings.freeze_backbone else View
    padding = int(preprocessing.size * (1 - settings.crop_ratio))
    return view_class("unaugmented", preprocessing.mean, preprocessing.std, padding, settings.symmetry)


def _build_datasets(split: Split, unaugmented_view: View, settings: Settings) -> dict[str, UsbDataset | None]:
    weak_view, strong_view = replace(unaugmented_view, strength="weak"), replace(unaugmented_view, strength="strong")
    alg = get_dataset_alg(settings.algorithm, settings.traits)
    # FOC's own loaders, and a frozen backbone, read the image store directly.
    is_batched = settings.fast or settings.freeze_backbone or settings.frozen_net or not settings.traits.requires_labels

    def build_dataset(indices: Indices, view: View, is_ulb: bool = False) -> UsbDataset:
        images, labels = StoreSubset(split.store, indices), split.labels[indices]
        if is_batched:
            return ImageDataset(alg, images, labels, view, strong_view, is_ulb)
        transform, strong_transform = (_build_pil_transform(v, split.store.item_shape[0]) for v in (view, strong_view))
        return BasicDataset(
            alg, images, labels, len(split.classes), transform, is_ulb=is_ulb, strong_transform=strong_transform
        )

    held_out = [
        *(build_dataset(indices, unaugmented_view) for indices in (split.val, split.test) if len(indices)),
        None,
        None,
    ]
    return {
        "train_lb": build_dataset(split.labeled, weak_view),
        "train_ulb": build_dataset(split.unlabeled, weak_view, is_ulb=True),
        "eval": held_out[0],
        "test": held_out[1],
    }


def _build_pil_transform(view: View, size: int) -> transforms.Compose:
    """Return `view` as USB makes it, one image at a time."""
    steps = []
    if view.strength != "unaugmented":
        steps.append(transforms.RandomCrop(size, padding=view.padding, padding_mode="reflect"))
        if view.symmetry in ("none", "mirror"):
            steps.append(transforms.RandomHorizontalFlip(0.5 if view.symmetry == "mirror" else 0))
        else:
            steps.append(partial(_apply_random_symmetry, view.symmetry))
    if view.strength == "strong":
        steps.append(RandAugment(3, 5))
    return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(view.mean, view.std)])


def _apply_random_symmetry(symmetry: Symmetry, image: Image.Image) -> Image.Image:
    transform_id = SYMMETRY_GROUPS[symmetry][int(torch.randint(len(SYMMETRY_GROUPS[symmetry]), ()))]
    result: Image.Image = functional.to_pil_image(
        apply_dihedral_transform(functional.pil_to_tensor(image), transform_id)
    )
    return result
