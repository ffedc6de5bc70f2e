"""Datasets, samplers and loaders over an image store."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from support import have_equal_weights
from torch.utils.data import DataLoader

from usb_simis.augmentation.transforms import View
from usb_simis.data import loaders, store
from usb_simis.data.dataset import ImageDataset
from usb_simis.data.decoding import ResizeSpec
from usb_simis.data.image_cache import decode_images
from usb_simis.data.loaders import StepLoader, StepSampler
from usb_simis.data.store import Store, StoreSubset
from usb_simis.testing.toy_runs import generate_images

WEAK_VIEW, STRONG_VIEW = (View(strength, (0, 0, 0), (1, 1, 1), 2) for strength in ("weak", "strong"))


def build_dataset(image_store=None):
    subset = StoreSubset(image_store or Store(generate_images([4, 3, 3])[0]), range(10))
    return ImageDataset("remixmatch", subset, np.zeros(10, dtype=int), WEAK_VIEW, STRONG_VIEW, is_ulb=True)


def load_batches(steps, device="cpu"):
    return list(StepLoader(StepSampler(build_dataset(), 4, lambda: steps, 0, 0), partial(torch.device, device)))


def test_step_loader_batch_depends_only_on_the_step(monkeypatch):
    all_batches = load_batches(range(6))
    monkeypatch.setitem(loaders._PIXELS_PER_CHUNK, "cpu", 1)
    assert all(have_equal_weights(*pair) for pair in zip(all_batches[3:], load_batches(range(3, 6)), strict=True))
    assert not have_equal_weights(all_batches[0], all_batches[1])


def test_step_sampler_partitions_each_epoch_among_ranks():
    samplers = [StepSampler(range(12), 3, partial(range, 2), 0, 0, rank, 2) for rank in range(2)]
    assert sorted(index for sampler in samplers for batch in sampler for index in batch) == list(range(12))


def test_store_subset_shares_the_store_after_copy_and_concatenation():
    dataset = build_dataset()
    concatenated = np.concatenate([copy.deepcopy(dataset).data, dataset.data[[2, 1]]])
    assert concatenated.store is dataset.data.store
    assert concatenated.indices.tolist() == [*range(10), 2, 1]


def test_file_store_is_readable_in_a_spawned_worker(data):
    image_store = decode_images(sorted((data / "train/amber").iterdir()), ResizeSpec(16)).store
    (batch,) = DataLoader(build_dataset(image_store), 10, num_workers=1, multiprocessing_context="spawn")
    torch.testing.assert_close(batch["x_ulb_w"].mean((0, 2, 3)) * 255, torch.tensor([200.0, 90, 40]), atol=3, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("memory_fraction", [0.25, 0], ids=["resident", "streamed"])
def test_step_loader_on_gpu_matches_cpu_without_synchronizing(monkeypatch, memory_fraction):
    monkeypatch.setattr(store, "MAX_GPU_MEMORY_FRACTION", memory_fraction)
    loader = StepLoader(StepSampler(build_dataset(), 4, partial(range, 4), 0, 0), partial(torch.device, "cuda", 0))
    list(loader)
    torch.cuda.set_sync_debug_mode("error")
    try:
        gpu_batches = list(loader)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for actual, expected in zip(gpu_batches, load_batches(range(4)), strict=True):
        assert all((actual[key].cpu() - expected[key]).abs().float().mean() < 0.005 for key in expected)
