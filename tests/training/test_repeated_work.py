"""Each image is listed, decoded and scored no more often than a run needs."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import have_equal_weights, read_csv, run_python, train_run

from usb_simis import registry
from usb_simis.data import decoding
from usb_simis.nets import Classifier
from usb_simis.testing.toy_runs import write_dataset
from usb_simis.training.adapters import _ReMixMatchAdapter
from usb_simis.training.base import ManagedAlgorithm


@pytest.fixture
def forward_counts(monkeypatch):
    """The number of images that the net has received, by whether it was in training mode."""
    counts, forward = Counter(), Classifier.forward

    def count_images(net, x, *args, **kwargs):
        counts[net.training] += len(x) if x.ndim == 4 else 0
        return forward(net, x, *args, **kwargs)

    monkeypatch.setattr(Classifier, "forward", count_images)
    return counts


def test_auto_values_and_training_read_the_dataset_once(tmp_path, stub_hub, monkeypatch):
    calls, read_folder = [], registry.DATASETS["folder"]
    monkeypatch.setitem(registry.DATASETS, "folder", lambda settings: calls.append(None) or read_folder(settings))
    train_run(write_dataset(tmp_path / "data"), "pretrained", num_train_iter="auto")
    assert len(calls) == 1


@pytest.mark.parametrize(("preset", "size"), [("pretrained", 16), ("frozen", 42)])
def test_photographs_are_decoded_once_for_training(tmp_path, stub_hub, monkeypatch, preset, size):
    root, rng = write_dataset(tmp_path / "data"), np.random.default_rng(0)
    for path in root.rglob("*.png"):
        pixels = np.array(Image.open(path).resize((64, 64))) // 2 + rng.integers(0, 64, (64, 64, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(path)
    decode_counts, decode_image = Counter(), decoding.decode_image

    def count_decoding(path, resize_spec, *options):
        decode_counts[Path(path).resolve()] += resize_spec.size <= 42  # The report's thumbnails are larger.
        return decode_image(path, resize_spec, *options)

    monkeypatch.setattr(decoding, "decode_image", count_decoding)
    run = train_run(root, preset, img_size=size, frozen_size=42)
    assert decode_counts == Counter(path.resolve() for path in root.rglob("*.png"))
    assert run.results["test"]["balanced_accuracy"] > 0.9


@pytest.mark.parametrize("method", ["simis_plus", "fixmatch_foc"])
def test_final_outputs_are_reused_and_unchanged(data, forward_counts, monkeypatch, method):
    settings = {"epoch": 1, "num_train_iter": 3, "num_eval_iter": 3, "amp": False}
    cached = train_run(data, "--method", method, out="cached", **settings)
    cached_count = forward_counts.pop(False)
    monkeypatch.setattr(ManagedAlgorithm, "enable_output_cache", lambda _: None)
    uncached = train_run(data, "--method", method, out="uncached", **settings)
    actual, expected = (read_csv(run.path / "predictions.csv") for run in (cached, uncached))
    assert forward_counts[False] - cached_count >= len(expected)
    assert [row["label"] for row in actual] == [row["label"] for row in expected]
    actual, expected = ([float(row["confidence"]) for row in rows] for rows in (actual, expected))
    assert actual == pytest.approx(expected, abs=1e-3)


def test_remixmatch_skips_two_of_nine_passes_and_trains_the_same_weights(data, forward_counts, monkeypatch):
    skipping = train_run(data, "--method", "remixmatch", uratio=1, out="skipping")
    skipping_count = forward_counts.pop(True)
    monkeypatch.setattr(_ReMixMatchAdapter, "_can_skip_passes", lambda _: False)
    complete = train_run(data, "--method", "remixmatch", uratio=1, out="complete")
    assert skipping_count / forward_counts[True] == pytest.approx(7 / 9)
    assert have_equal_weights(skipping.checkpoint["model"], complete.checkpoint["model"])


def test_check_does_not_import_torch(data):
    imports = run_python("-X", "importtime", "-m", "usb_simis", "check", data).stderr
    assert "usb_simis.data.splitting" in imports
    assert "torch" not in imports
