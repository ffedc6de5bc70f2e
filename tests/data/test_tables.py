"""Reading tables of labels and votes, EcoTaxa exports and DCIC annotations."""

import json
import unicodedata
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from openpyxl import Workbook
from support import write_ecotaxa

from usb_simis import InputError
from usb_simis.data.annotations import read_source
from usb_simis.settings.schema import TableSettings
from usb_simis.testing.toy_runs import write_images
from usb_simis.text import escape_cell, read_text_and_encoding, unescape_cell

ROWS = [("img/000.png", "NA"), ("img/001.png", "007"), ("img/002.png", "cladocère"), ("img/003.png", "")]
STANDARD_CSV = "image,label\n" + "".join(f"{image},{label}\n" for image, label in ROWS)


@pytest.fixture(autouse=True)
def _write_image_files(tmp_path):
    write_images(tmp_path / "img", (6,), 0, classes=None)


def read_labels(data="table.csv", **settings):
    """Return the split name and class of each image, by the number in its file name."""
    source = read_source(data, TableSettings(**settings))
    return {
        int(Path(image).stem): (split_name, None if part.labels is None else source.classes[part.labels[index]])
        for split_name, part in source.parts.items()
        for index, image in enumerate(part.images)
    }


def write_table(text, name="table.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


EXPECTED_LABELS = {0: ("train", "NA"), 1: ("train", "007"), 2: ("train", "cladocère"), 3: ("unlabeled", None)}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (STANDARD_CSV, "utf-8"),
        (STANDARD_CSV.replace(",", ";").replace("\n", "\r\n"), "cp1252"),
        (STANDARD_CSV.replace(",", "\t"), "utf-16"),
        (STANDARD_CSV.replace("\n", "\r"), "utf-8-sig"),
        (STANDARD_CSV.replace("/", "\\"), "utf-8"),
        (STANDARD_CSV.replace(",", " , ").replace("image", " Image Path").replace("label", "CLASS "), "utf-8"),
        ("Images\nsurvey of May, 2026\n\n" + STANDARD_CSV.replace("\n", "\n,\n\n"), "utf-8"),
        ("sep=;\n" + STANDARD_CSV.replace(",", ";"), "utf-8"),
        (STANDARD_CSV.replace("\n", ",,\n"), "utf-8"),
        (STANDARD_CSV.replace("003.png,", "003.png"), "utf-8"),
        (unicodedata.normalize("NFD", STANDARD_CSV), "utf-8"),
        (
            ",file_name,notes,species\n"
            + "".join(f'{index},"{image}","a, b",{label}\n' for index, (image, label) in enumerate(ROWS)),
            "utf-8",
        ),
    ],
)
def test_read_source_is_independent_of_encoding_and_dialect(text, encoding):
    assert read_labels(write_table(text, encoding=encoding)) == EXPECTED_LABELS


def test_read_source_reads_a_workbook():
    workbook = Workbook()
    for row in [("Labels",), (), ("image", "label"), *ROWS]:
        workbook.active.append(row)
    workbook.save("table.xlsx")
    assert read_labels("table.xlsx") == EXPECTED_LABELS


def test_read_source_applies_the_split_column():
    rows = ["0.png,a,Train", "1.png,b,", "2.png,a,valid", "3.png,b,TEST", "4.png,c,unlabelled", "5.png,,test"]
    actual = read_labels(write_table("image,label,split\n" + "".join(f"img/00{row}\n" for row in rows)))
    assert actual == {0: ("train", "a"), 1: ("train", "b"), 2: ("val", "a"), 3: ("test", "b"), 4: ("unlabeled", None)}


def test_read_source_reports_missing_files_and_conflicting_labels():
    source = read_source(
        write_table(STANDARD_CSV + "img/missing.png,x\n,NA\nimg/000.png,007\nimg/001.png,007\n"), TableSettings()
    )
    assert [(Path(path).name, reason) for path, reason, _ in source.problems] == [
        ("missing.png", f"no such file ({Path('table.csv').absolute()}, row 6)"),
        ("table.csv, row 7", "the row names no image"),
        ("000.png", "used with no label: conflicting labels '007', 'NA'"),
    ]
    assert (len(source.train.images), len(source.unlabeled.images)) == (2, 2)


VOTES = {0: "aaa", 1: "bb", 2: "aab", 3: "ab", 4: "bbc"}
LONG_ROWS = [
    f"img/00{image}.png,v{annotator},{vote}\n" for image, votes in VOTES.items() for annotator, vote in enumerate(votes)
]
VOTE_TABLES = {
    "long": "image,annotator,label\n" + "".join(LONG_ROWS),
    "wide": "image,ana,ben,cy\n" + "".join(f"img/00{image}.png,{','.join(votes)}\n" for image, votes in VOTES.items()),
    "counts": "image,a,b,c,total\n"
    + "".join(
        f"img/00{image}.png,{votes.count('a')},{votes.count('b')},{votes.count('c') or ''},{len(votes)}\n"
        for image, votes in VOTES.items()
    ),
}


@pytest.mark.parametrize("layout", VOTE_TABLES)
def test_read_source_gives_equal_labels_for_each_vote_layout(layout):
    source = read_source(write_table(VOTE_TABLES[layout]), TableSettings())
    assert (source.classes, source.train.labels, source.problems) == (["a", "b", "c"], [0, 1], [])
    assert source.notes[-1].startswith("3 images have less agreement")
    assert [label for _, (_, label) in sorted(read_labels(vote_agreement=0.5).items())] == ["a", "b", "a", None, "b"]


def test_read_source_is_independent_of_vote_order():
    expected = read_labels(write_table(VOTE_TABLES["long"]), vote_agreement=0)
    assert read_labels(write_table("image,annotator,label\n" + "".join(LONG_ROWS[::-1])), vote_agreement=0) == expected
    assert expected[3] == ("unlabeled", None)


@pytest.mark.parametrize(
    ("text", "message", "corrective_settings"),
    [
        ("id,label\nimg/000.png,a\n", "no column named 'image'", {"image_column": "id"}),
        ("file,path,label\nx,img/000.png,a\n", "'file' and 'path'", {"image_column": "path"}),
        ("image,label,class\nimg/000.png,a,b\n", "'label' and 'class'", {"label_column": "Label"}),
        ("image,genus,site\nimg/000.png,a,bay\n", "which of its columns", {"label_column": "genus"}),
        ("image,ana,ben\nimg/000.png,1,1\nimg/001.png,2,2\n", "could be counts", {"votes": "wide"}),
        ("image,label,split\nimg/000.png,a,dev\n", "row 2: split 'dev'", None),
        ("image,a,b\nimg/000.png,3,0\nimg/001.png,0,two\n", "row 3, column 'b'", None),
        ("image,label\nimg/000.png,a\nimg/001.png,b\nimg/002.png,egg, fish\n", "row 4: 3 cells", None),
        ('image,label\nimg/000.png,"a\nimg/001.png,b\n', "quote is left open", None),
        ("image,label\nelsewhere/000.png,a\n", "no such file", None),
        ('image,a,b\nimg/000.png,"1,200",0\nimg/001.png,0,2\n', "'1,200' is not an unambiguous vote count", None),
        ("image,label\nimg/000.png,a\0\n", "is not text", None),
        ("img_file_name,object_annotation_status\nimg/000.png,valid\n", "row 2: object_annotation_status", None),
        ("", "no column named", None),
    ],
)
def test_read_source_rejects_an_ambiguous_or_invalid_table(text, message, corrective_settings):
    with pytest.raises(InputError, match=message):
        read_labels(write_table(text))
    if corrective_settings:
        assert read_labels(**corrective_settings)[0][0] == "train"


def test_read_source_reports_similar_class_names():
    source = read_source(write_table("image,label\nimg/000.png,Egg\nimg/001.png,egg\n"), TableSettings())
    assert "'Egg' and 'egg' are different classes" in source.notes[-1]


def test_ecotaxa_reader_uses_only_validated_rows_as_labels():
    first_rows = [("o0", "000.png", 0, "egg<other", "validated"), ("o1", "001.png", 0, "egg<other", "predicted")]
    second_rows = [
        ("o2", "img/002.png", 1, "cladocère", "Validated"),
        ("o2", "img/003.png", 2, "cladocère", "validated"),
    ]
    write_ecotaxa(Path("img/ecotaxa_a.tsv"), first_rows)
    write_ecotaxa(Path("ecotaxa_b.txt"), [*second_rows, ("o4", "img/004.png", 0, "fish", "dubious")], False, "latin-1")
    unlabeled = dict.fromkeys([1, 4, 5], ("unlabeled", None))
    assert read_labels(".") == {0: ("train", "egg<other"), 2: ("train", "cladocère")} | unlabeled
    (issue,) = read_source(".", TableSettings()).problems
    assert (Path(issue.path).name, "object o2" in issue.problem) == ("003.png", True)
    assert read_labels(Path("img/ecotaxa_a.tsv").rename("img/renamed.tsv"))[1] == ("unlabeled", None)


def test_dcic_reader_counts_each_entry_as_one_vote():
    votes = [(0, "a"), (0, "a"), (1, "b"), (1, None), (2, "a"), (2, "b"), (2, "a")]
    entries = [{"image_path": f"Old/img/00{image}.png", "class_label": name, "created_at": ""} for image, name in votes]
    Path("annotations.json").write_text(json.dumps([{"annotations": entries[:3]}, {"annotations": entries[3:]}]))
    assert [label for _, (_, label) in sorted(read_labels(".").items())] == ["a", "b", None, None, None, None]
    assert read_labels(".", vote_agreement=0.6)[2] == ("train", "a")
    Path("annotations.json").write_text('[{"annotations": [{"class_label": "a"}]}]')
    with pytest.raises(InputError, match="0/annotations/0/image_path"):
        read_labels(".")


def test_directory_table_matches_images_by_file_name():
    write_table("image,label\n000.png,a\nimg/001.png,b\nother/002.png,b\n", "labels.csv")
    assert read_labels(".") == {0: ("train", "a"), 1: ("train", "b")} | dict.fromkeys(range(2, 6), ("unlabeled", None))


def test_extra_labels_add_and_correct_labels_and_keep_splits():
    write_table(
        "image,label,split\nimg/000.png,a,\nimg/001.png,b,\nimg/002.png,,\nimg/003.png,a,test\nimg/004.png,a,\n"
    )
    write_table("image,label\nimg/000.png,b\nimg/002.png,new\nimg/003.png,b\nimg/004.png,\n", "more.csv")
    actual = read_labels(extra_labels="more.csv")
    assert actual == {0: ("train", "b"), 1: ("train", "b"), 2: ("train", "new"), 3: ("test", "b"), 4: ("train", "a")}


def test_extra_labels_treat_directories_as_classes_only_if_names_match():
    write_table("image,label\n000.png,a\n001.png,b\n", "more.csv")
    assert read_labels(".", extra_labels="more.csv")[2] == ("unlabeled", None)
    write_table("image,label\n000.png,img\n001.png,b\n", "more.csv")
    assert read_labels(".", extra_labels="more.csv")[2] == ("train", "img")


def test_read_source_ignores_a_predictions_table_in_the_directory():
    write_table("image,label,confidence,error\nimg/000.png,a,0.5,\n", "labels.csv")
    assert read_labels(".")[0] == ("train", "img")


def test_directory_table_keeps_the_test_directory_held_out():
    Path("test").mkdir()
    Path("img/005.png").rename("test/005.png")
    write_table("image,label\n000.png,a\n005.png,a\n", "labels.csv")
    assert read_labels(".")[5] == ("test", "a")


@given(st.text("'=+-@1.a\t", max_size=5))
def test_escape_cell_prevents_formulas_and_round_trips(text):
    cell = escape_cell(text)
    assert unescape_cell(cell) == text
    assert not cell.startswith(("=", "+", "@", "\t"))
    assert not cell.startswith("-") or float(cell) <= 0


@given(st.text(st.characters(categories=["L", "S", "Zs"]), min_size=1, max_size=12), st.sampled_from([None, "cp1250"]))
@example("Loë Sümé-Baçnîsâ", None)
def test_read_text_and_encoding_prefers_valid_utf_8_to_a_code_page(name, code_page):
    text = f"image,label\nimg/000.png,{name}\n"
    assert read_text_and_encoding(Path(write_table(text)), 1000, code_page) == (text, "utf_8")
