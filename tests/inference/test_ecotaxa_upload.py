"""The upload file meets the requirements of EcoTaxa's importer, and never overwrites a validated object."""

import codecs
from pathlib import Path

import pytest
from PIL import Image
from support import check_data, read_csv, run_command, write_ecotaxa

from usb_simis.testing.toy_runs import write_images

EXPORT_ROWS = [
    ("validé", "images/000.png", 0, "amber", "validated"),
    ("œuf", "images/001.png", 0, "amber", "predicted"),
    ("discarded", "images/002.png", 0, "", "X"),
]


@pytest.fixture(autouse=True)
def export():
    write_images(Path("export/images"), (1, 1, 1), 9, classes=None)
    return write_ecotaxa(Path("export/ecotaxa_export.tsv"), EXPORT_ROWS)


def predict_upload(trained_run, source):
    """Run `predict --format=ecotaxa` on `source`, and return the rows after the column type row."""
    result = run_command("predict", trained_run.path, source, "--format=ecotaxa")
    assert result.status == 0, result.stderr
    return read_csv("ecotaxa_predictions.tsv", "\t")[1:]


@pytest.mark.parametrize("source", ["export", "export/images", "export/ecotaxa_export.tsv", "export/list.csv"])
def test_upload_omits_validated_objects_for_each_source_type(trained_run, source):
    Path("export/list.csv").write_text("image\n" + "".join(f"{row[1]}\n" for row in EXPORT_ROWS))
    for _ in range(2):
        assert [row["object_id"] for row in predict_upload(trained_run, source)] == ["œuf"]
    assert Path("ecotaxa_predictions.tsv").read_bytes().startswith(codecs.BOM_UTF8)


def test_upload_of_one_image_has_only_its_object(trained_run):
    assert [row["object_id"] for row in predict_upload(trained_run, "export/images/001.png")] == ["œuf"]


@pytest.mark.parametrize("source", ["export", "export/images"])
def test_upload_requires_the_status_column(trained_run, export, source):
    export.write_text("object_id\timg_file_name\nfirst\timages/000.png\n")
    result = run_command("predict", trained_run.path, source, "--format=ecotaxa")
    assert (result.status, "object_annotation_status" in result.stderr) == (2, True)


def test_upload_has_the_category_ids_of_the_export(trained_run, export):
    lines = [
        "object_id img_file_name object_annotation_status object_annotation_category object_annotation_category_id"
    ]
    lines += ["a images/000.png validated blue 25828", "b images/001.png predicted amber 7", "c images/002.png   "]
    export.write_text("".join(line.replace(" ", "\t") + "\n" for line in lines))
    rows = predict_upload(trained_run, "export")
    assert [list(row.values())[-3:] for row in rows] == [["blue", "predicted", "25828"], ["clover", "predicted", ""]]


def test_upload_omits_new_objects_in_unsupported_image_formats(trained_run, export):
    export.unlink()
    Image.open("export/images/000.png").save("export/images/scan.tif")
    assert [row["object_id"] for row in predict_upload(trained_run, "export/images")] == [
        "000.png",
        "001.png",
        "002.png",
    ]


def test_check_counts_a_discarded_object_as_unlabeled(export):
    write_ecotaxa(
        export, [EXPORT_ROWS[0], (*EXPORT_ROWS[1][:3], "blue", "validated"), (*EXPORT_ROWS[2][:3], "clover", "X")]
    )
    summary = check_data("export")
    assert (summary["classes"], summary["unlabeled"]) == ({"amber": 1, "blue": 1}, 1)


def test_upload_rejects_an_invalid_parent_export_only_if_it_lists_the_images(trained_run):
    invalid_export = Path("export/ecotaxa_invalid.tsv")
    write_ecotaxa(invalid_export, [("other", "other/000.png", 0, "amber", "unknown")])
    assert [row["object_id"] for row in predict_upload(trained_run, "export/images")] == ["œuf"]
    write_ecotaxa(invalid_export, [("other", "images/001.png", 0, "amber", "unknown")])
    result = run_command("predict", trained_run.path, "export/images", "--format=ecotaxa")
    assert (result.status, "'unknown'" in result.stderr) == (2, True)
