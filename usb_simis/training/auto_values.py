"""The values of the settings that are `auto`. They depend on the images and the device, never on a timing."""

from collections.abc import Collection
from typing import NamedTuple

import torch

from ..data.decoding import ResizeSpec, decode_batch
from ..data.splitting import compute_requested_counts
from ..frozen.backbone import merges_background
from ..frozen.sparse_vit import PATCH_SIZE, find_background_patches
from ..nets.devices import has_bfloat16
from ..registry import DATASETS
from ..settings.schema import Settings
from .data.sources import SourceReader

AUTO = "auto"
AUTO_KEYS = ("num_train_iter", "num_warmup_iter", "num_eval_iter", "img_size", "frozen_size")
_USB_DATASET_SIZE = 50_000
_MIN_STEPS, _WARMUP_FRACTION = 100, 0.05
_GPU_MIN_STEPS_FACTOR = 4
_MIN_IMAGE_SIZE, _MAX_IMAGE_SIZE = 84, 224
_BACKGROUND_SAMPLE_SIZE, _MIN_BACKGROUND_FRACTION = 128, 0.5


class _Budget(NamedTuple):
    pass_count: int  # Over the training images.
    max_steps: int
    patch_count: float  # That the backbone may embed in total.


_GPU_BUDGET = _Budget(30, 20_000, 1e9)
_BFLOAT16_BUDGET, _FLOAT32_BUDGET = _Budget(5, 1_500, 3.6e6), _Budget(3, 900, 1.6e6)


def compute_auto_values(
    settings: Settings, keys: Collection[str], source_reader: SourceReader, device: torch.device
) -> dict[str, int]:
    """Return a value for each of `keys`, given the other `settings` and `device`. `source_reader` may go unused."""
    budget, steps, values = _select_budget(settings, device), settings.num_train_iter, {}
    if "num_train_iter" in keys:
        steps = budget.pass_count * _count_training_images(settings, source_reader) // settings.batch_size
        steps = min(max(steps, _MIN_STEPS * (_GPU_MIN_STEPS_FACTOR if device.type == "cuda" else 1)), budget.max_steps)
        values["num_train_iter"] = steps = steps + -steps % settings.epoch
    values |= {"num_warmup_iter": int(_WARMUP_FRACTION * steps), "num_eval_iter": steps // settings.epoch}
    values["frozen_size"] = _MAX_IMAGE_SIZE
    for key, net in (("img_size", settings.net), ("frozen_size", settings.frozen_net)):
        if key in keys and net:
            values[key] = _select_image_size(net, budget.patch_count / _count_training_images(settings, source_reader))
            is_frozen = key == "frozen_size" or settings.freeze_backbone
            if is_frozen and _is_mostly_background(net, settings, source_reader):
                values[key] += 2 * PATCH_SIZE
    return {key: values[key] for key in keys}


def _select_budget(settings: Settings, device: torch.device) -> _Budget:
    if device.type == "cuda":
        return _GPU_BUDGET
    return _BFLOAT16_BUDGET if has_bfloat16(device) and settings.fast and settings.amp else _FLOAT32_BUDGET


def _count_training_images(settings: Settings, source_reader: SourceReader) -> int:
    if settings.dataset not in DATASETS:
        return _USB_DATASET_SIZE
    source = source_reader.read_source(settings)
    labeled_counts, unlabeled_counts = compute_requested_counts(settings, len(source.classes))
    count = sum(labeled_counts + unlabeled_counts) if labeled_counts and unlabeled_counts else len(source.train.images)
    return max(1, count + len(source.unlabeled.images))


def _is_mostly_background(net: str, settings: Settings, source_reader: SourceReader) -> bool:
    """Return whether `net` merges most patches of the training images, for which a larger size compensates."""
    if settings.dataset not in DATASETS or not merges_background(net, settings.feature_version):
        return False
    source = source_reader.read_source(settings)
    images = [*source.train.images, *source.unlabeled.images]
    sample = images[:: 1 + len(images) // _BACKGROUND_SAMPLE_SIZE]
    batch = decode_batch(sample, ResizeSpec.from_settings(8 * PATCH_SIZE, settings))
    pixels = torch.from_numpy(batch.pixels[[not error for error in batch.errors]])
    return bool(find_background_patches(pixels.permute(0, 3, 1, 2).float()).float().mean() > _MIN_BACKGROUND_FRACTION)


def _select_image_size(net: str, max_patches: float) -> int:
    """Return the largest size within `max_patches`. Coarse steps keep the feature cache valid as a dataset grows."""
    patch_size = PATCH_SIZE if "patch14" in net else 16
    sizes = range(_MAX_IMAGE_SIZE, _MIN_IMAGE_SIZE - 1, -2 * patch_size)
    return next((size for size in sizes if (size // patch_size) ** 2 <= max_patches), sizes[-1])
