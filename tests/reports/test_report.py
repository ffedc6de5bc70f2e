"""report.html, predictions.csv and label_next.csv."""

import re
from itertools import pairwise
from pathlib import Path

import pytest
from support import attempt_training, read_csv, run_command, train_run

from usb_simis.reports.charts import compute_ticks
from usb_simis.testing.toy_runs import write_dataset, write_images

HTML_INJECTION = "<img src=x onerror=alert(1)>"


def test_compute_ticks_returns_round_numbers_that_cover_the_range():
    assert compute_ticks(0, 3000) == [0, 1000, 2000, 3000]
    assert compute_ticks(0, 0.43) == pytest.approx([0, 0.1, 0.2, 0.3, 0.4, 0.5])
    assert len(compute_ticks(0, 0)) == 2


def test_report_of_121_classes_is_legible_in_a_browser(tmp_path, browser):
    names = [HTML_INJECTION, "=1+1", *(f"a_rather_long_name_for_class_{index}" for index in range(119))]
    write_images(tmp_path / "data/train", [4, 3] + [1] * 119, 0, names)
    write_images(tmp_path / "data/test", [1] * 121, 1, names)
    write_images(tmp_path / "data/unlabeled", [20] * 3, 2, None)
    run = train_run(tmp_path / "data", simis_share=0.5)
    page, events = browser.new_page(viewport={"width": 420, "height": 800}), []
    for event in ("request", "dialog", "pageerror", "console"):
        page.on(event, lambda payload: events.append(getattr(payload, "url", payload)))
    page.goto(url := (run.path / "report.html").absolute().as_uri())

    assert events == [url]
    assert page.evaluate("document.documentElement.scrollWidth") <= 420
    assert sorted(page.locator("#class-table td:first-child").all_inner_texts()) == sorted(names)
    assert f"{run.results['test']['balanced_accuracy']:.1%}" in page.locator(".metric").first.inner_text()
    thumbnail_widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(thumbnail_widths) > 48
    assert set(thumbnail_widths) == {96}
    boxes = [name.bounding_box() for name in page.locator("#matrix text[text-anchor=end]").all()]
    assert len(boxes) == 121
    assert all(box["height"] >= 10 and box["x"] >= 0 for box in boxes)
    assert all(below["y"] - above["y"] >= 10 for above, below in pairwise(boxes))


def test_report_command_rebuilds_the_page_without_the_images(tmp_path):
    run = train_run(write_dataset(tmp_path / "data"))
    page = (run.path / "report.html").read_text()
    (run.path / "report.html").unlink()
    (tmp_path / "data").rename(tmp_path / "moved")
    assert run_command("report", run.path).status == 0
    assert (run.path / "report.html").read_text() == page
    assert run_command("report", "moved").status == 2


def test_predictions_csv_lists_every_file_and_omits_hidden_labels(tmp_path):
    root = write_dataset(tmp_path / "data")
    (root / "unlabeled/empty.jpg").touch()
    rows = read_csv(train_run(root, labeled_fraction=0.5).path / "predictions.csv")
    assert sorted(row["image"] for row in rows) == sorted(
        path.relative_to(root).as_posix() for path in root.rglob("*.*")
    )
    assert [row["image"] for row in rows if row["error"]] == ["unlabeled/empty.jpg"]
    assert {row["given_label"] for row in rows if row["role"] == "unlabeled"} == {""}


def test_edited_label_next_csv_is_trained_on_and_never_overwritten(data):
    table = train_run(data).path / "label_next.csv"
    header, first_row, *other_rows = table.read_text().splitlines()
    assert len(other_rows) == 35
    table.write_text(edited_text := "\n".join([header, first_row.replace(",,", ",blue,"), *other_rows]))
    run = train_run(data, "--labels", table, "--overwrite")
    assert run.read_json("split.json")["labeled_counts"] == [18, 7, 3]
    assert len(read_csv("run/label_next_2.csv")) == 35
    train_run(data, "--overwrite")
    assert table.read_text() == edited_text


def test_train_does_not_overwrite_its_input(data):
    table = train_run(data).path / "predictions.csv"
    result = attempt_training(data, "--labels", table, "--overwrite")
    assert (result.status, "would write over its input" in result.stderr, Path(table).exists()) == (2, True, True)


def test_report_glossary_defines_exactly_the_terms_on_the_page(trained_run, tmp_path):
    def read_terms(run):
        assert run_command("report", run.path).status == 0
        page = (run.path / "report.html").read_text()
        definitions = dict(re.findall(r'id="term-([^"]+)"><dt>.+?</dt><dd>(.*?)</dd>', page))
        assert all(definitions.values())
        assert definitions.keys() == set(re.findall(r'href="#term-([^"]+)"', page))
        return definitions.keys()

    metric_terms = {"balanced-accuracy", "tail-accuracy", "macro-F1", "interval", "recall", "precision"}
    assert metric_terms <= read_terms(trained_run)
    assert metric_terms.isdisjoint(read_terms(train_run(write_dataset(tmp_path / "data", test=()))))
