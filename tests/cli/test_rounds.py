"""Labeling rounds: the next run trains on the user's labels and corrections, and not on the model's predictions."""

import shutil
from pathlib import Path

import pytest
from support import Run, check_data, get_check_error, read_csv, run_command, train_run, write_csv

from usb_simis.settings.yaml_files import read_yaml
from usb_simis.testing.toy_runs import write_dataset

CLASS_COUNTS = {"amber": 18, "blue": 6, "clover": 3}
CORRECTED_CLASS_COUNTS = {"amber": 17, "blue": 7, "clover": 3}  # After one amber image is relabeled as blue.


def label_suggestions(run_path, count, label="clover"):
    """Assign `label` to the first `count` rows of the label_next.csv in `run_path`, and return that file's path."""
    rows = read_csv(table := Path(run_path, "label_next.csv"))
    return write_csv(table, [row | {"label": label if index < count else ""} for index, row in enumerate(rows)])


def train_next_round(previous_run, output_directory, *arguments):
    result = run_command("train", "--from-run", previous_run, "--out", output_directory, *arguments)
    assert result.status == 0, result.stderr
    return Run(output_directory)


@pytest.mark.parametrize("command", ["train", "predict"])
def test_only_changed_and_confirmed_predictions_become_labels(data, command):
    table = train_run(data).path / "predictions.csv"
    if command == "predict":
        run_command("predict", "run", data, "--out", table := "predicted.csv")
    rows = {row["image"]: row | {"confirmed": ""} for row in read_csv(table)}
    rows["unlabeled/000.png"]["label"] = "zebra"
    rows["unlabeled/001.png"] |= {"confirmed": "yes"}
    expected = CLASS_COUNTS | {"zebra": 1}
    expected[rows["unlabeled/001.png"]["label"]] += 1
    summary = check_data(data, "--labels", write_csv(table, list(rows.values()), "utf-8-sig"))
    assert (summary["classes"], summary["unlabeled"], summary["test"]) == (expected, 34, 15)


def test_unchanged_prediction_rows_do_not_revert_a_correction(data):
    table = train_run(data).path / "predictions.csv"
    corrections = write_csv("corrections.csv", [{"image": "train/amber/000.png", "label": "blue"}])
    assert check_data(data, "--labels", corrections, "--labels", table)["classes"] == CORRECTED_CLASS_COUNTS


def test_predictions_without_a_change_record_require_confirmation():
    root = write_dataset(Path("data"), unlabeled=(), test=()) / "train"
    rows = [{"image": "amber/000.png", "label": "blue", "confidence": 0.5, "error": ""}]
    table = write_csv(root / "labels.csv", rows, "utf-8-sig")
    assert check_data(root)["classes"] == CLASS_COUNTS
    assert "confirmed" in get_check_error(root, "--labels", table)
    write_csv(table, [rows[0] | {"confirmed": "x"}])
    assert check_data(root, "--labels", table)["classes"] == CORRECTED_CLASS_COUNTS


def test_from_run_inherits_settings_and_all_earlier_labels(data):
    train_run(data, "--method", "simis_la", margin=1, out="first")
    label_suggestions("first", 5)
    train_next_round("first", "second", "lr=0.01")
    table = label_suggestions("second", 4, "zebra")
    run = train_next_round("second", "third", "--labels", table)
    settings = read_yaml(run.path / "config.yaml")
    assert run.read_json("split.json")["labeled_counts"] == [18, 6, 8, 4]
    assert [settings[key] for key in ("margin", "img_size", "lr", "imb_algorithm")] == [[1] * 4, 16, 0.01, "simis_la"]
    assert train_next_round("third", "fourth", "--method", "fixmatch").results["method"] == "fixmatch"
    assert "not a run directory" in run_command("train", "--from-run", data).stderr


def test_suggestions_table_includes_the_labels_of_earlier_rounds(data):
    train_run(data, "--labels", label_suggestions(train_run(data, out="first").path, 5), out="second")
    run = train_run(data, "--labels", label_suggestions("second", 4))
    assert run.read_json("split.json")["labeled_counts"] == [18, 6, 12]


def test_saved_config_accepts_a_new_class_and_keeps_its_label_tables(data):
    first = write_csv("first.csv", [{"image": "unlabeled/000.png", "label": "amber"}])
    second = write_csv("second.csv", [{"image": "unlabeled/001.png", "label": "zebra"}])
    config = train_run(data, "--labels", first).path / "config.yaml"
    result = run_command("train", config, "--labels", second, "--out", "next")
    assert result.status == 0, result.stderr
    assert Run("next").read_json("split.json")["labeled_counts"] == [19, 6, 3, 1]


@pytest.mark.parametrize("image_path", ["train/amber/017.png", "amber\\017.png", "/moved/data/train/amber/017.png"])
def test_correction_matches_every_reported_form_of_a_path(data, image_path):
    table = write_csv("corrections.csv", [{"image": image_path, "label": "blue"}])
    assert check_data(data, "--labels", table)["classes"] == CORRECTED_CLASS_COUNTS


def test_ambiguous_correction_names_both_images(data):
    table = write_csv("corrections.csv", [{"image": "amber/000.png", "label": "blue"}])
    error = get_check_error(data, "--labels", table)
    assert all(f"{split_name}/amber/000.png" in error for split_name in ("train", "test"))


def test_copied_project_uses_its_own_images():
    train_run(write_dataset(Path("old/data")), out="old/run")
    shutil.copytree("old", "new")
    for table in (label_suggestions("new/run", 5), label_suggestions("old/run", 5)):
        summary = check_data("new/data", "--labels", table)
        assert (summary["labeled"], summary["unlabeled"]) == (32, 31)
    split = train_next_round("new/run", "new/next").read_json("split.json")
    assert [Path(path).relative_to(Path.cwd()).parts[0] for path in split["labeled"]] == ["new"] * 32


@pytest.mark.parametrize("typo", ["clovre", "cloverr", "Clover"])
def test_misspelled_label_is_reported_and_creates_no_class(data, typo):
    table = write_csv("more.csv", [{"image": "unlabeled/000.png", "label": typo}])
    summary = check_data(data, "--labels", table)
    (issue,) = summary["problems"]
    assert summary["classes"] == CLASS_COUNTS
    assert "misspelling of 'clover'" in issue["problem"]
    assert check_data(data, "--labels", table, f"new_classes={typo}")["classes"] == CLASS_COUNTS | {typo: 1}


@pytest.mark.parametrize(
    "names", [("stage_II", "stage_III"), ("class_1", "class_2"), ("shapeA", "shapeB"), ("mouse", "moose")]
)
def test_enumerated_and_short_names_are_classes(data, names):
    rows = [{"image": str(data / f"unlabeled/00{index}.png"), "label": names[index == 0]} for index in range(5)]
    assert check_data(write_csv("table.csv", rows))["classes"] == {names[0]: 4, names[1]: 1}
