"""The `predict` and `export` commands, and the `Model` class."""

import csv
import io
import json
import pickle
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from support import read_csv, run_command, run_python, train_run, write_csv, write_ecotaxa

import usb_simis
from usb_simis.testing.toy_runs import CLASSES, CONVERGING_RUN, generate_images, write_images


def run_predict(*arguments):
    """Run `predict`, and return the rows of its standard output."""
    result = run_command("predict", *arguments)
    assert result.status == 0, result.stderr
    return list(csv.DictReader(io.StringIO(result.stdout)))


@pytest.fixture
def image_directory(tmp_path):
    write_images(tmp_path / "in/deep", (1, 1, 1), 9, classes=None)
    return tmp_path / "in"


def test_predict_writes_a_row_per_image_with_errors_for_unreadable_files(trained_run, image_directory):
    Image.fromarray(generate_images((1,), size=64)[0][0]).save(image_directory / "valid.JPG")
    (image_directory / "corrupt.jpg").write_bytes((image_directory / "valid.JPG").read_bytes()[:900])
    (image_directory / "empty.jpg").touch()
    (image_directory / "notes.txt").write_text("x")
    rows = run_predict(trained_run.path, image_directory)
    assert list(rows[0]) == ["image", "label", "confidence", "error", "predicted_label"]
    assert [(row["image"], row["label"], bool(row["error"])) for row in rows] == [
        ("corrupt.jpg", "", True),
        *((f"deep/00{index}.png", name, False) for index, name in enumerate(CLASSES)),
        ("empty.jpg", "", True),
        ("valid.JPG", "amber", False),
    ]


def test_predict_lists_each_image_of_a_table_once(trained_run, image_directory):
    (image_directory / "table.csv").write_text("File;a;b\ndeep\\001.png;x;y\nmissing.png;;\ndeep\\001.png;x;y\n")
    rows = run_predict(trained_run.path / "model.safetensors", image_directory / "table.csv", "--probabilities")
    assert [(row["image"], row["label"]) for row in rows] == [("deep/001.png", "blue"), ("missing.png", "")]
    assert rows[0]["p_blue"] == rows[0]["confidence"]
    assert sum(float(rows[0][f"p_{name}"]) for name in CLASSES) == pytest.approx(1, abs=1e-4)
    assert "no such file" in rows[1]["error"]


@pytest.mark.parametrize("names", [["1", "2", "10"], ["=1+1", "<b>x<", "NA"]])
def test_predict_preserves_numeric_and_formula_class_names(tmp_path, names):
    write_images(tmp_path / "data", (9, 9, 9), 0, classes=names)
    train_run(tmp_path / "data", **CONVERGING_RUN)
    expected_cells = {name: "'=1+1" if name == "=1+1" else name for name in names}
    assert run_command("predict", "run", "data", "--out", "data/predicted.csv").status == 0
    assert {(row["image"].partition("/")[0], row["label"]) for row in read_csv("data/predicted.csv")} == {
        (cell, cell) for cell in expected_cells.values()
    }
    write_csv("data/predicted.csv", [row | {"confirmed": "yes"} for row in read_csv("data/predicted.csv")])
    assert json.loads(run_command("check", "data/predicted.csv", "--json").stdout)["classes"] == dict.fromkeys(names, 9)


def test_ecotaxa_upload_lists_each_unvalidated_object_once(trained_run, image_directory):
    rows = [("o0", "000.png", 0, "x", "predicted"), ("o1", "002.png", 2, "", ""), ("o1", "001.png", 1, "", "")]
    rows += [("o2", "002.png", 0, "x", "dubious"), ("o3", "missing.png", 0, "", ""), ("o" * 251, "000.png", 0, "", "")]
    write_ecotaxa(image_directory / "deep/ecotaxa_a.tsv", rows)
    write_ecotaxa(image_directory / "ecotaxa_b.tsv", [("o0", "deep/000.png", 0, "x", "validated")])
    (image_directory / "unlisted.png").touch()
    result = run_command(
        "predict",
        trained_run.path,
        image_directory,
        "--format",
        "ecotaxa",
        "--out",
        image_directory / "ecotaxa_out.tsv",
    )
    assert "1 images are in no EcoTaxa table" in result.stderr
    assert "2 labeled, 2 failed, 1 skipped as validated" in result.stderr
    assert (image_directory / "ecotaxa_out.tsv").read_text("utf-8-sig").splitlines() == [
        "object_id\tsample_id\timg_file_name\timg_rank\tobject_annotation_category\tobject_annotation_status",
        "[t]\t[t]\t[t]\t[f]\t[t]\t[t]",
        "o1\tnet_1\tdeep/001.png\t1\tblue\tpredicted",
        "o2\tnet_1\tdeep/002.png\t0\tclover\tpredicted",
    ]


def test_ecotaxa_upload_creates_objects_for_a_directory_without_an_export(trained_run, image_directory):
    assert run_command("predict", trained_run.path, image_directory, "--format", "ecotaxa").status == 0
    _, first, *_ = read_csv("ecotaxa_predictions.tsv", "\t")
    assert (first["object_id"], first["img_file_name"]) == ("deep/000.png", "in/deep/000.png")
    assert (
        "ecotaxa_*.tsv"
        in run_command("predict", trained_run.path, image_directory, "--format", "ecotaxa", "--out", "Out.tsv").stderr
    )


@pytest.mark.parametrize("output_path", ["in/table.csv", "in/deep/000.png", "in/user.csv", "in"])
def test_predict_never_overwrites_an_input(trained_run, image_directory, output_path):
    (image_directory / "table.csv").write_text("image,label,confidence,error\ndeep/000.png,x,,\n")
    (image_directory / "user.csv").write_text("image,label\n")
    original_files = {path: path.read_bytes() for path in image_directory.rglob("*.*")}
    assert run_command("predict", trained_run.path, image_directory / "table.csv", "--out", output_path).status == 2
    assert {path: path.read_bytes() for path in image_directory.rglob("*.*")} == original_files


@pytest.mark.parametrize(("source", "message"), [("nowhere", "no file or directory"), (".", "has no images")])
def test_predict_rejects_a_source_without_images(trained_run, source, message):
    result = run_command("predict", trained_run.path, source, "--out", "out.csv")
    assert (result.status, message in result.stderr, Path("out.csv").exists()) == (2, True, False)


def test_model_file_has_the_permissions_of_other_run_files(trained_run):
    assert (trained_run.path / "model.safetensors").stat().st_mode == (trained_run.path / "results.json").stat().st_mode


def test_stream_has_bounded_read_ahead(trained_run):
    indices, image = count(), generate_images((1,))[0][0]
    first = next(usb_simis.load(trained_run.path).stream((str(index), image) for index in indices))
    assert (first.image, first.label) == ("0", "amber")
    assert next(indices) < 1000


def test_predict_accepts_paths_pil_images_and_arrays(trained_run, image_directory):
    model, (arrays, _) = usb_simis.load(trained_run.path), generate_images((1, 1, 1))
    assert (model.classes, model.results["steps"]) == (CLASSES, 60)
    for images in (image_directory, sorted(image_directory.rglob("*.png")), arrays, map(Image.fromarray, arrays)):
        assert [prediction.label for prediction in model.predict(images)] == CLASSES
    for image in (image_directory / "deep/001.png", arrays[1], Image.fromarray(arrays[1])):
        (prediction,) = model.predict(image, probabilities=True)
        assert prediction.probabilities["blue"] == prediction.confidence > 0.5
    with pytest.raises(usb_simis.InputError, match="no model"):
        usb_simis.load("nowhere")


def test_predict_does_not_import_usb(data, tmp_path):
    settings = {"net": "timm/test_resnet", "use_pretrain": False, "freeze_backbone": True}
    train_run(data, "frozen", **settings)
    code = f"import sys, usb_simis; print(len(usb_simis.predict('run', {str(data)!r})), 'semilearn' in sys.modules)"
    assert run_python("-c", code).stdout.split() == ["78", "False"]


@pytest.mark.parametrize(
    ("preset", "method", "size"),
    [("scratch", "abc", 16), ("frozen", "simis_plus", 28), ("pretrained", "simis_plus", 16)],
)
def test_export_matches_the_probabilities_of_predict(data, stub_hub, preset, method, size):
    train_run(data, preset, "--method", method, img_size=size, amp=False)
    result = run_command("export", "run", "--out", "model.onnx")
    assert result.status == 0, result.stderr
    session = onnxruntime.InferenceSession("model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    arrays, _ = generate_images((2, 1, 1), size=json.loads(metadata["preprocessing"])["size"])
    (exported,) = session.run(None, {"images": arrays.transpose(0, 3, 1, 2).astype(np.float32) / 255})
    expected = usb_simis.predict("run", arrays, probabilities=True)
    assert json.loads(metadata["classes"]) == CLASSES
    np.testing.assert_allclose(
        exported, [list(prediction.probabilities.values()) for prediction in expected], atol=2e-3
    )


def test_export_writes_no_file_if_probabilities_differ(trained_run, monkeypatch):
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *_: [np.zeros((5, 3), dtype=np.float32)])
    result = run_command("export", trained_run.path, "--out", "model.onnx")
    assert (result.status, "differ" in result.stderr, list(Path().iterdir())) == (1, True, [])


def test_model_supports_pickling(trained_run, image_directory):
    model = usb_simis.load(trained_run.path)
    assert pickle.loads(pickle.dumps(model)).predict(image_directory) == model.predict(image_directory)


def test_model_results_require_the_run_directory(trained_run):
    model = usb_simis.load(trained_run.path / "model.safetensors")
    assert (model.results, model.report) == (trained_run.results, trained_run.path / "report.html")
    with pytest.raises(usb_simis.InputError, match="outside its run directory"):
        _ = usb_simis.load(shutil.copy(model.path, ".")).results


def test_predict_selects_the_image_column_of_a_data_frame(trained_run, image_directory):
    class DataFrame(dict):
        columns = property(dict.keys)

    model, paths = usb_simis.load(trained_run.path), sorted(image_directory.rglob("*.png"))
    assert [row.label for row in model.predict(DataFrame(depth=[1, 2, 3], file_name=paths))] == CLASSES
    with pytest.raises(usb_simis.InputError, match="image_column"):
        model.predict(DataFrame(first=paths, second=paths))


def test_export_rejects_a_model_over_the_protobuf_limit(trained_run, monkeypatch):
    weights = {"large": torch.empty(2**29, device="meta")}
    monkeypatch.setattr("usb_simis.inference.network.Network.state_dict", lambda *_, **__: weights)
    result = run_command("export", trained_run.path, "--out", "model.onnx")
    assert (result.status, "2 GB" in result.stderr) == (2, True)


def test_predict_reports_progress_with_a_total_only_for_sized_inputs(trained_run, monkeypatch, caplog):
    monkeypatch.setattr("usb_simis.progress._FIRST_LINE_SECONDS", 0)
    model, (arrays, _) = usb_simis.load(trained_run.path), generate_images((1, 1, 1))
    model.predict(arrays)
    model.predict(iter(arrays))
    lines = [message.split("  ")[0] for message in caplog.messages if message.startswith("Predicting")]
    assert lines == ["Predicting: 1/3", "Predicting: 1"]
