"""Held-out and unlabeled images never become training labels, however the data is laid out and passed."""

import json
import os
from pathlib import Path

import pytest
from openpyxl import Workbook
from support import check_data, get_check_error, write_csv, write_unique_images

CLASS_COUNTS = {"cat": 2, "dog": 1}
TRAIN_FILES = ["cat/0.png", "cat/1.png", "dog/2.png"]


def count_images(*arguments):
    """Run `check`, and return the labeled counts by class and the sizes of the unlabeled, val and test sets."""
    summary = check_data(*arguments)
    return summary["classes"], summary["unlabeled"], summary["val"], summary["test"]


def write_table(columns, values, directories=("images",) * 5, name="labels.csv"):
    """Write five images to `directories`, and a table with one row of `values` per image in the extra `columns`."""
    labels = ["cat", "cat", "dog", "cat", "dog"]
    rows = [
        {"image": f"{directory}/{index}.png", "label": label, **dict(zip(columns, row, strict=True))}
        for index, (directory, label, row) in enumerate(zip(directories, labels, values, strict=True))
    ]
    write_unique_images(*(f"data/{row['image']}" for row in rows))
    return write_csv(f"data/{name}", rows)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("TrainImages", "TestImages"),
        ("l_train", "test"),
        ("train2017", "test2017"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("labeled/train", "labeled/hold-out"),
        ("train/train", "train/test"),
        (".", "testset"),
    ],
)
def test_check_recognizes_split_directories(train, test):
    write_unique_images(*(f"data/{train}/{file}" for file in TRAIN_FILES), f"data/{test}/cat/3.png")
    assert count_images("data") == (CLASS_COUNTS, 0, 0, 1)


def test_check_recognizes_split_directories_inside_classes():
    write_unique_images(*(f"data/{file.replace('/', '/train/')}" for file in TRAIN_FILES), "data/dog/test/3.png")
    assert count_images("data") == (CLASS_COUNTS, 0, 0, 1)


@pytest.mark.parametrize(
    ("prefix", "name"), [("", "no_label"), ("", "Not labelled"), ("train/", "train/unlabeled"), ("l_train/", "u_train")]
)
def test_check_recognizes_unlabeled_directories(prefix, name):
    write_unique_images(*(f"data/{prefix}{file}" for file in TRAIN_FILES), f"data/{name}/3.png")
    assert count_images("data") == (CLASS_COUNTS, 1, 0, 0)


@pytest.mark.parametrize("names", [("train", "bus"), ("valid", "invalid"), ("test tube", "beaker")])
def test_check_keeps_classes_that_are_named_like_splits(names):
    write_unique_images(*(f"data/{name}/0.png" for name in names))
    assert count_images("data") == (dict.fromkeys(names, 1), 0, 0, 0)


@pytest.mark.parametrize(
    ("file", "assignment", "expected"),
    [
        ("test/3.png", "split_directories={test: class}", (CLASS_COUNTS | {"test": 1}, 0, 0, 0)),
        ("field_test/cat/3.png", "split_directories={field_test: test}", (CLASS_COUNTS, 0, 0, 1)),
        ("unsorted/3.png", "no_label_names=unsorted", (CLASS_COUNTS, 1, 0, 0)),
        ("cat/test/night/3.png", "class_depth=1", (CLASS_COUNTS, 0, 0, 1)),
    ],
)
def test_check_names_the_setting_for_an_ambiguous_directory(file, assignment, expected):
    write_unique_images(*(f"data/{name}" for name in (*TRAIN_FILES, file)))
    assert assignment.partition("=")[0] in get_check_error("data")
    assert count_images("data", assignment) == expected


def test_check_labels_a_flat_validation_directory_from_a_table():
    write_unique_images(*(f"data/train/{file}" for file in TRAIN_FILES), "data/val/3.png")
    write_csv("data/val.csv", [{"image": "val/3.png", "label": "dog"}])
    assert count_images("data", "--labels", "data/val.csv") == (CLASS_COUNTS, 0, 1, 0)
    write_csv("data/val.csv", [{"image": "3", "label": "dog"}])
    assert "no such file as '3'" in get_check_error("data", "--labels", "data/val.csv")


@pytest.mark.parametrize(
    ("columns", "values", "directories"),
    [
        (["Usage"], [["Training"]] * 3 + [["valid"], ["PublicTest"]], ["images"] * 5),
        (["phase"], [[""]] * 3 + [["val"], ["test"]], ["images"] * 5),
        (["is_valid", "isTest"], [[False, 0]] * 3 + [[True, 0], [False, 1]], ["images"] * 5),
        ([], [[]] * 5, ["train"] * 3 + ["val", "test"]),
        ([], [[]] * 5, ["images/a"] * 3 + ["images/valid_set", "images/test"]),
    ],
)
def test_split_is_independent_of_how_the_table_is_passed(columns, values, directories):
    table = write_table(columns, values, directories)
    assert count_images(table) == count_images("data") == (CLASS_COUNTS, 0, 1, 1)
    assert count_images("data", "--labels", Path(table).rename("data/other.csv")) == (CLASS_COUNTS, 0, 1, 1)


def test_check_reads_a_table_within_one_test_directory_as_training_data():
    assert count_images(write_table([], [[]] * 5, ["test/a"] * 3 + ["test/b"] * 2)) == ({"cat": 3, "dog": 2}, 0, 0, 0)


@pytest.mark.parametrize(
    ("columns", "values"),
    [
        (["is_valid"], [[True]] * 4 + [[False]]),
        (["first", "second"], [["train", "test"]] * 3 + [["test", "train"]] * 2),
        (["stage"], [["train"]] * 3 + [["test"], ["extra"]]),
    ],
)
def test_check_names_the_setting_for_an_ambiguous_split_column(columns, values):
    table = write_table(columns, values)
    assert "split_column" in get_check_error(table)
    assert count_images(table, "split_column=False") == ({"cat": 3, "dog": 2}, 0, 0, 0)


def test_extra_labels_move_a_held_out_image_only_with_split_column():
    table = write_table(["split"], [["train"]] * 5, ["train"] * 3 + ["test"] * 2, "other.csv")
    assert "split_column" in get_check_error("data", "--labels", table)
    assert count_images("data", "--labels", table, "split_column=split") == count_images(table)


@pytest.mark.parametrize("cell", ["#N/A", "#REF!", "#NAME?", "#DIV/0!", "#WERT!", "unlabeled", "No label"])
def test_check_reads_a_marker_as_no_label(cell):
    write_unique_images(*TRAIN_FILES, "3.png")
    rows = [{"image": file, "label": Path(file).parent.name or cell} for file in (*TRAIN_FILES, "3.png")]
    assert count_images(write_csv("table.csv", rows)) == (CLASS_COUNTS, 1, 0, 0)


@pytest.mark.parametrize("cell", ["N/A", "nan", "None", "-1", "?"])
def test_check_names_the_setting_for_an_ambiguous_label(cell):
    write_unique_images(*TRAIN_FILES, "3.png")
    write_csv(
        "table.csv", [{"image": file, "label": Path(file).parent.name or cell} for file in (*TRAIN_FILES, "3.png")]
    )
    assert "no_label_names" in get_check_error("table.csv")
    assert count_images("table.csv", f'no_label_names=["{cell}"]') == (CLASS_COUNTS, 1, 0, 0)
    assert count_images("table.csv", "no_label_names=[]") == (CLASS_COUNTS | {cell: 1}, 0, 0, 0)


SITE_FILES = ["north/0.png", "north/1.png", "south/2.png"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("survey.json", json.dumps({"images": [{"file_name": file} for file in SITE_FILES], "categories": []})),
        ("metadata.jsonl", "".join(json.dumps({"path": file, "label": "fox"}) + "\n" for file in SITE_FILES)),
        ("sightings.csv", "file,species\nnorth/0.png,fox\nnorth/1.png,deer\n"),
        ("list.txt", "north/0.png 0\nnorth/1.png 1\n"),
    ],
)
def test_check_rejects_class_directories_with_an_unread_label_file(name, content):
    write_unique_images(*(f"data/{file}" for file in SITE_FILES))
    Path("data", name).write_text(content)
    assert all(text in get_check_error("data") for text in (name, "class_depth"))
    assert check_data("data", "class_depth=1")["classes"] == {"north": 2, "south": 1}


def test_check_accepts_class_directories_with_unrelated_files():
    write_unique_images(*(f"data/{file}" for file in TRAIN_FILES))
    Path("data/LICENSE.txt").write_text("cat/0.png CC-BY by A\ncat/1.png CC-BY by B\n")
    Path("data/sizes.csv").write_text("image,width\ncat/0.png,16\ncat/1.png,17\n")
    Path("data/index.txt").write_text("cat/0.png 0\ncat/1.png 0\ndog/2.png 1\n")
    assert check_data("data")["classes"] == CLASS_COUNTS


def test_check_skips_an_unreadable_subdirectory(monkeypatch):
    def scan_directory(path, scandir=os.scandir):
        if str(path).endswith("private"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    write_unique_images(*(f"data/{file}" for file in (*TRAIN_FILES, "private/3.png")))
    monkeypatch.setattr(os, "scandir", scan_directory)
    summary = check_data("data")
    assert summary["classes"] == CLASS_COUNTS
    assert [issue["problem"] for issue in summary["problems"]] == ["unreadable directory: Permission denied"]


def test_check_suggests_foc_only_for_existing_unlabeled_images():
    write_unique_images("flat/0.png", "flat/1.png")
    assert "--method foc" in get_check_error("flat")
    assert check_data("flat", "algorithm=foc")["unlabeled"] == 2
    error = get_check_error(write_csv("table.csv", [{"image": "elsewhere/0.png", "label": "cat"}]))
    assert ("no such file" in error, "foc" in error.replace(str(Path.cwd()), "")) == (True, False)


def test_check_finds_the_worksheet_with_images():
    write_unique_images(*TRAIN_FILES)
    workbook = Workbook()
    workbook.active.title = "Notes"
    workbook.active.append(["Collected in May"])
    workbook.save("notes.xlsx")
    for title, files in (("First", TRAIN_FILES), ("Second", TRAIN_FILES[1:])):
        sheet = workbook.create_sheet(title)
        for row in [("image", "label"), *((file, Path(file).parent.name) for file in files)]:
            sheet.append(row)
    workbook.save("table.xlsx")
    assert check_data("table.xlsx")["classes"] == CLASS_COUNTS
    assert check_data("table.xlsx", "sheet=Second")["classes"] == {"cat": 1, "dog": 1}
    assert "did you mean 'Second'" in get_check_error("table.xlsx", "sheet=Secnd")
    assert "sheets searched are ['Notes']" in get_check_error("notes.xlsx")


@pytest.mark.parametrize(
    ("encoding", "names", "is_detected"),
    [
        ("cp1251", ["морская звезда", "медуза", "креветка"], True),
        ("shift_jis", ["カイアシ類", "珪藻", "仔魚"], False),
        ("gbk", ["桡足类", "硅藻", "仔鱼"], True),
        ("windows-1250", ["żółw", "łoś", "jeleń"], False),
    ],
)
def test_check_detects_a_code_page_or_names_the_setting(encoding, names, is_detected):
    write_unique_images(*TRAIN_FILES)
    write_csv(
        "table.csv", [{"image": file, "label": name} for file, name in zip(TRAIN_FILES, names, strict=True)], encoding
    )
    summary = check_data("table.csv")
    assert "set encoding" in summary["notes"][0]
    assert set(summary["classes"]) == set(names) or not is_detected
    write_csv("more.csv", [{"image": TRAIN_FILES[0], "label": names[1]}])
    assert check_data("table.csv", f"encoding={encoding}", "--labels=more.csv")["classes"] == {names[1]: 2, names[2]: 1}
