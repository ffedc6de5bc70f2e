"""The cross-validated metrics and the confidence are valid for objects that are not in the training set."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import get_training_error, read_csv, train_run, write_csv

from usb_simis.frozen.backbone import Backbone
from usb_simis.settings.yaml_files import read_yaml
from usb_simis.testing.toy_runs import CLASSES, CONVERGING_RUN, write_dataset

FROZEN_SETTINGS = {"img_size": 28, "symmetry": "none"}


@pytest.fixture
def pooled_backbone(stub_hub, monkeypatch, tmp_path):
    """Features that tolerate a small shift, as a pretrained backbone's do."""

    def extract_features(backbone, pixels, _=0):
        pooled = torch.nn.functional.adaptive_avg_pool2d(pixels.permute(0, 3, 1, 2).float() / 255, 8).flatten(1)
        return torch.cat([pooled, pooled], dim=1).to(next(backbone.parameters()).device)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(Backbone, "forward", extract_features)


def write_objects(has_shared_pixels):
    """Write 3 frames each of 30 objects with arbitrary labels, and return their rows."""
    rng, rows = np.random.default_rng(0), []
    for index in range(30):
        scene = np.asarray(Image.fromarray(rng.integers(0, 256, (9, 9, 3), dtype=np.uint8)).resize((36, 36)))
        for shift in range(3):
            frame = scene[shift : shift + 32, shift : shift + 32] * rng.uniform(0.8, 1)
            # Without shared pixels, only the average color of each region links an object's frames.
            frame = frame if has_shared_pixels else 0.2 * frame + 0.8 * rng.integers(0, 256, (32, 32, 1))
            Image.fromarray(frame.astype(np.uint8)).save(name := f"{rng.bytes(4).hex()}.png")
            rows.append({"image": name, "label": CLASSES[index % 3], "object": f"object_{index}"})
    return rows


def assert_chance_level(run):
    metrics = run.results["cross_validated"]
    assert metrics["images"] == 90
    assert metrics["balanced_accuracy"] < 0.55


def test_folds_keep_near_duplicates_together(pooled_backbone):
    run = train_run(write_csv("table.csv", write_objects(True)), "pretrained", frozen_size=28, symmetry="none")
    assert_chance_level(run)
    assert run.read_json("review.json")["scored"]["interval"] > 0.11  # 90 independent images would give at most 0.1.
    assert read_yaml(run.path / "config.yaml")["frozen_weight"] == 0.5


def test_folds_keep_an_ecotaxa_sample_together(pooled_backbone):
    rows = [
        {"object_id": row["image"], "img_file_name": row["image"], "sample_id": row["object"]}
        | {"object_annotation_category": row["label"], "object_annotation_status": "validated"}
        for row in write_objects(False)
    ]
    assert_chance_level(train_run(write_csv("export.csv", rows), "frozen", **FROZEN_SETTINGS))


def test_folds_keep_the_values_of_group_column_together(pooled_backbone):
    table = write_csv("table.csv", write_objects(False))
    assert (
        train_run(table, "frozen", out="ungrouped", **FROZEN_SETTINGS).results["cross_validated"]["balanced_accuracy"]
        > 0.6
    )
    assert "group_column is 'site'" in get_training_error(table, "frozen", group_column="site", **FROZEN_SETTINGS)
    assert_chance_level(train_run(table, "frozen", group_column="object", **FROZEN_SETTINGS))


def test_cluster_names_are_trained_on_and_not_scored(stub_hub):
    root = write_dataset(Path("data"), test=())
    first = train_run(root, "frozen", "--method=fixmatch_foc", out="first", **FROZEN_SETTINGS)
    table = first.path / "clusters/cluster_names.csv"
    write_csv(table, [row | {"label": "clover"} for row in read_csv(table)])
    run = train_run(root, "frozen", "--labels", table, **FROZEN_SETTINGS)
    assert run.results["cross_validated"] == first.results["cross_validated"]
    assert (sum(run.read_json("split.json")["labeled_counts"]), run.results["cross_validated"]["images"]) == (63, 27)
    assert run.read_json("split.json")["provenance"] == ["dataset"] * 27 + ["cluster"] * 36


def test_suggested_images_are_trained_on_and_not_scored(stub_hub):
    root = write_dataset(Path("data"), test=())
    table = train_run(root, "frozen", out="first", **FROZEN_SETTINGS).path / "label_next.csv"
    correction = {"image": "train/amber/000.png", "label": "blue", "suggestion": ""}
    write_csv(table, [*(row | {"label": row["suggestion"]} for row in read_csv(table)[:10]), correction])
    run = train_run(root, "frozen", "--labels", table, **FROZEN_SETTINGS)
    assert (sum(run.read_json("split.json")["labeled_counts"]), run.results["cross_validated"]["images"]) == (37, 27)


@pytest.mark.parametrize("preset", ["frozen", "pretrained"])
def test_confidence_is_calibrated_and_the_report_describes_it(pooled_backbone, preset):
    """A third of the labels are wrong, so no prediction is correct with a probability of 0.9."""
    root = write_dataset(Path("data"), train=(45, 45, 45), unlabeled=(20, 20, 20), test=())
    for index, path in enumerate(sorted(root.glob("train/*/*.png"))[::3]):
        wrong_label = (CLASSES.index(path.parent.name) + 1 + index % 2) % 3
        path.rename(root / "train" / CLASSES[wrong_label] / path.name)
    run = train_run(root, preset, **CONVERGING_RUN | FROZEN_SETTINGS)
    rows = [row for row in read_csv(run.path / "predictions.csv") if row["role"] == "unlabeled"]
    confidence = np.array([float(row["confidence"]) for row in rows])
    assert confidence.mean() == pytest.approx(run.results["cross_validated"]["accuracy"], abs=0.08)
    reported = {row["least"]: row["share"] for row in run.read_json("review.json")["scored"]["by_confidence"]}
    for threshold in (0.5, 0.7, 0.9):
        assert reported.get(threshold, 0) == pytest.approx((confidence >= threshold).mean(), abs=0.02)


def test_validation_images_calibrate_a_model_with_no_backbone():
    root = write_dataset(Path("data"), val=(10, 10, 10))
    for path in sorted(root.glob("val/amber/*.png")):
        path.rename(root / "val/blue" / path.name)
    rows = [row for row in read_csv(train_run(root, **CONVERGING_RUN).path / "predictions.csv") if row["role"] == "val"]
    assert np.mean([float(row["confidence"]) for row in rows]) == pytest.approx(2 / 3, abs=0.1)


def test_explicit_symmetry_gives_the_same_frozen_weight_as_auto(data, stub_hub, monkeypatch):
    from usb_simis.frozen.symmetry_detection import SymmetryResult

    monkeypatch.setattr(
        "usb_simis.frozen.prototype_model.detect_symmetry", lambda *_: SymmetryResult("flip", (), frozenset({0, 1}))
    )
    automatic, explicit = (train_run(data, "pretrained", symmetry=name, out=name) for name in ("auto", "flip"))
    assert (
        read_yaml(explicit.path / "config.yaml")["frozen_weight"]
        == read_yaml(automatic.path / "config.yaml")["frozen_weight"]
        < 0.34
    )
