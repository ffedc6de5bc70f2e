"""Compares the frozen model's speed and accuracy with those of timm's own forward pass on padded squares.

    python benchmarks/embedding.py DATA_DIRECTORY --sizes 112 140

DATA_DIRECTORY is a layout from folders.py. The first size is timm's, and each size is also run with the background
merged. Only the labeled and the test images are embedded, from an empty cache and with no transformed copies.
"""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from tables import print_table

from usb_simis.data.annotations import read_source
from usb_simis.data.decoding import ResizeSpec
from usb_simis.data.splitting import CHECK_SIZE, Split, decode_source
from usb_simis.frozen.embedder import Embedder
from usb_simis.frozen.prototype_model import FrozenModel, load_backbone
from usb_simis.functional.metrics import ClassificationMetrics
from usb_simis.nets.acceleration import keep_freed_memory
from usb_simis.settings.schema import Settings

BACKBONE = "timm/vit_small_patch14_dinov2.lvd142m"


def measure_backbone(split: Split, size: int, feature_version: int) -> list[str]:
    """Return the table cells of the images per second, including decoding, and of the balanced test accuracy."""
    settings = Settings(
        frozen_net=BACKBONE, frozen_size=size, frozen_weight=1, feature_version=feature_version, amp=True
    )
    backbone, indices = load_backbone(settings), np.concatenate([split.labeled, split.test])
    start_time = time.perf_counter()
    Embedder(backbone, ResizeSpec(size), split).fill_cache(indices)
    throughput = len(indices) / (time.perf_counter() - start_time)
    predictions = FrozenModel(backbone, split, ResizeSpec(size), settings).compute_logits()[split.test].argmax(1)
    metrics = ClassificationMetrics.from_predictions(split.labels[split.test], predictions, len(split.classes))
    return [f"{throughput:.0f}", f"{100 * metrics.balanced_accuracy:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[112, 140])
    args = parser.parse_args()
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["XDG_CACHE_HOME"] = cache_directory
        split = decode_source(read_source(args.data_directory, Settings()), ResizeSpec(CHECK_SIZE))
        split = replace(split, unlabeled=split.unlabeled[:0])
        rows = [["timm", str(args.sizes[0]), *measure_backbone(split, args.sizes[0], 1)]]
        rows += [["Background merged", str(size), *measure_backbone(split, size, 2)] for size in args.sizes]
    print_table(["Forward pass", "Pixels", "Images per second", "Balanced accuracy"], rows)


if __name__ == "__main__":
    main()
