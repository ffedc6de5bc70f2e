"""Backward compatibility with format_1/run, which release 0.1.0 wrote. Never regenerate or edit that directory.

The run is simis_plus over fixmatch_foc in an ensemble with a frozen net. All nets started from random weights,
and the dataset is the synthetic images in format_1/photos.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import Run, check_data, read_csv, run_command, train_run, write_csv

import usb_simis
from usb_simis.settings.yaml_files import read_yaml


@pytest.fixture(autouse=True)
def _copy_format_1_files():
    shutil.copytree(Path(__file__).with_name("format_1"), ".", dirs_exist_ok=True)


def test_format_1_model_reproduces_its_predictions():
    saved_rows = {row["image"]: row for row in read_csv("run/predictions.csv")}
    predictions = usb_simis.predict("run/model.safetensors", "photos")
    saved_labels = {image: row["label"] for image, row in saved_rows.items()}
    assert {prediction.image: prediction.label for prediction in predictions} == saved_labels
    saved_confidences = [float(saved_rows[prediction.image]["confidence"]) for prediction in predictions]
    assert [prediction.confidence for prediction in predictions] == pytest.approx(saved_confidences, rel=0.02)
    assert usb_simis.load("run").evaluate("photos")["recall"] == Run("run").results["val"]["recall"]


def test_format_1_model_reproduces_its_clusters():
    assert run_command("cluster", "run", "photos", "--out", "new_clusters").status == 0
    saved, current = (
        {row["image"].rpartition("photos/")[2]: row["cluster"] for row in read_csv(f"{directory}/clusters.csv")}
        for directory in ("run/clusters", "new_clusters")
    )
    assert saved.items() <= current.items()
    assert len(set(saved.values())) > 1


def test_format_1_run_regenerates_its_report():
    Path("run/report.html").unlink()
    assert run_command("report", "run").status == 0
    assert "clover" in Path("run/report.html").read_text()


def test_format_1_run_resumes(stub_hub):
    result = run_command("train", "num_train_iter=18", "epoch=3", "--data=photos", "--out=run", "--resume")
    assert result.status == 0, result.stderr
    assert "Resumed at step 12 " in result.stderr
    assert (Run("run").results["steps"], len(Run("run").read_metric("eval/loss"))) == (18, 3)
    assert read_yaml(Path("run/config.yaml"))["decoder_version"] == 1


def test_format_1_model_keeps_its_16_bit_scale():
    Image.fromarray(np.full((16, 16), 257 * 15, dtype=np.uint16)).save("dark.png")
    actual, expected = usb_simis.predict("run", ["dark.png", np.full((16, 16), 15, dtype=np.uint8)])
    assert actual.confidence == expected.confidence


def test_format_1_model_keeps_its_stages(data):
    """In format 1 the number after @ is a feature index: the stage count minus 1 if the net has no stem feature."""
    path = train_run(data, net="timm/test_convnext@2", use_pretrain=False, out="new").path / "model.safetensors"
    with safe_open(path, "pt") as file:
        metadata = file.metadata()["usb_simis"].replace("convnext@2", "convnext@1")
    save_file(load_file(path), "old.safetensors", {"format": "1", "usb_simis": metadata})
    assert usb_simis.predict("old.safetensors", "photos") == usb_simis.predict(path, "photos")


def test_format_1_run_starts_the_next_round(stub_hub):
    write_csv("run/label_next.csv", [row | {"label": "zebra"} for row in read_csv("run/label_next.csv")[:2]])
    assert check_data("photos", "--labels=run/label_next.csv")["classes"]["zebra"] == 2
    result = run_command("train", "--from-run=run", "--out=next")
    assert result.status == 0, result.stderr
    assert Run("next").read_json("split.json")["labeled_counts"] == [5, 3, 2, 2]


def test_unsupported_format_version_is_rejected(stub_hub):
    with safe_open("run/model.safetensors", "pt") as file:
        save_file(load_file("run/model.safetensors"), "format_3", file.metadata() | {"format": "3"})
    assert "has format 3" in run_command("predict", "format_3", "photos").stderr
    checkpoint = Run("run").checkpoint
    checkpoint["usb_simis"]["format"] = 3
    torch.save(checkpoint, "run/latest_model.pth")
    assert "has format 3" in run_command("train", "--data=photos", "--out=run", "--resume").stderr
    Path("run/review.json").write_text(json.dumps({"format": 3}))
    assert "not in format 1" in run_command("report", "run").stderr
