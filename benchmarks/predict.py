"""Compares the throughput of `predict` with that of the model's forward pass, on generated images that are not cached.

    python benchmarks/predict.py RUN IMAGE_DIRECTORY --images 1000 10000

IMAGE_DIRECTORY gets one subdirectory of generated images for each value of --images.
"""

import argparse
import subprocess
import time
from pathlib import Path

import numpy as np
import torch
from measurement import USB_SIMIS, measure_command
from PIL import Image

import usb_simis
from usb_simis.data.decoding import decode_batches
from usb_simis.nets.acceleration import keep_freed_memory

FORWARD_PASS_SECONDS = 8


def write_images(directory: Path, image_count: int) -> None:
    """Add gray JPEGs with the sizes of plankton images to `directory`, until it contains `image_count`."""
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(image_count)
    for index in range(len(list(directory.iterdir())), image_count):
        noise = Image.fromarray(rng.integers(0, 256, (8, 8), dtype=np.uint8))
        noise.resize(rng.integers(40, 120, 2).tolist()).save(directory / f"{index}.jpg")


@torch.inference_mode()
def measure_forward_throughput(run_path: Path, image_directory: Path) -> float:
    """Return the images per second of the forward pass alone, on one decoded batch from `image_directory`."""
    keep_freed_memory()
    network = usb_simis.load(run_path).network
    pixels = torch.from_numpy(next(decode_batches(image_directory.iterdir(), network.resize_spec)).pixels)
    network(pixels)
    start_time, image_count = time.perf_counter(), 0
    while time.perf_counter() - start_time < FORWARD_PASS_SECONDS:
        image_count += len(network(pixels))
    return image_count / (time.perf_counter() - start_time)


def measure_prediction(run_path: Path, image_directory: Path) -> str:
    """Run `predict` on `image_directory`, and describe its latency, throughput and peak memory."""
    usage = measure_command(["-u", *USB_SIMIS, "predict", run_path, image_directory], stdout=subprocess.PIPE)
    row_seconds = usage.line_seconds[1:]  # The first line is the CSV header.
    throughput = len(row_seconds) / (row_seconds[-1] - row_seconds[0])
    return f"first result {row_seconds[0]:.1f} s, {throughput:.0f} images/s, peak {1024 * usage.peak_gigabytes:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_path", type=Path)
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("--images", dest="image_counts", type=int, nargs="+", default=[1000])
    args = parser.parse_args()
    directories = {count: args.image_directory / str(count) for count in args.image_counts}
    for image_count, directory in directories.items():
        write_images(directory, image_count)
        print(f"{image_count} images: {measure_prediction(args.run_path, directory)}", flush=True)
    print(f"forward pass: {measure_forward_throughput(args.run_path, directories[args.image_counts[0]]):.0f} images/s")


if __name__ == "__main__":
    main()
