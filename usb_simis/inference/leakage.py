"""Finds the images that a model cannot be scored on, because its run used them."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ..data.decoding import ResizeSpec
from ..data.image_cache import decode_images
from ..data.splitting import CHECK_SIZE, Split
from ..runs.directory import SPLIT, find_run_directory
from ..runs.model_file import encode_digests
from .network import Network

# For each split that is scored, the run's splits that it must not overlap. Labels that a user has since given to the
# run's unlabeled images are a valid check of its predictions for them.
_EXCLUDED_SPLITS = {"test": ("labeled", "unlabeled", "val"), "val": ("labeled", "unlabeled"), "labeled": ("labeled",)}


def find_seen_images(network: Network, model_path: Path, split: Split, split_name: str) -> NDArray[np.bool_]:
    """Return a mask of the images of `split_name` in `split` that `network` was trained or validated on.

    `model_path` is the run directory or model file that `network` was read from.
    """
    run_digests = network.digests or _compute_digests_from_run(model_path)
    seen_digests = torch.cat([run_digests.get(name, encode_digests([])) for name in _EXCLUDED_SPLITS[split_name]])
    indices = split.indices_by_split[split_name]
    is_seen = np.zeros(len(indices), dtype=bool)
    for digests in (split.content_digests, split.digests):
        is_seen |= torch.isin(encode_digests(digests[index] for index in indices), seen_digests).numpy()
    return is_seen


def _compute_digests_from_run(model_path: Path) -> dict[str, torch.Tensor]:
    """Hash the images that split.json lists and that still exist, since a format 1 model file stores no digests."""
    directory = find_run_directory(model_path)
    if directory is None or not directory.read_format(SPLIT):
        return {}
    split_record, digests = directory.read_json(SPLIT), {}
    for name in _EXCLUDED_SPLITS["test"]:
        if paths := [item for item in split_record.get(name, ()) if isinstance(item, str) and Path(item).is_file()]:
            infos = [info for info in decode_images(paths, ResizeSpec(CHECK_SIZE)).infos if not info.error]
            digests[name] = encode_digests(digest for info in infos for digest in (info.digest, info.content_digest))
    return digests
