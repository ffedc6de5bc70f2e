"""The `check` command, and the commands that the README and the guide show."""

import json
import re
import shlex
from pathlib import Path

import pytest
from PIL import Image
from semilearn.core.utils import IMB_ALGORITHMS
from support import ROOT, attempt_training, get_training_error, read_csv, run_command, train_run, write_ecotaxa

from usb_simis.testing.toy_runs import CLASSES, generate_images, write_dataset, write_images


def test_check_reports_the_split_that_train_uses(tmp_path):
    root = write_dataset(tmp_path / "data", train=(18, 6, 1), val=(2, 2, 0))
    Image.fromarray(generate_images((1,), size=64)[0][0]).save(root / "intact.jpg")
    (root / "train/blue/truncated.jpg").write_bytes((root / "intact.jpg").read_bytes()[:900])
    (root / "train/blue/empty.jpg").touch()
    (root / "test/amber/copy.png").write_bytes((root / "train/amber/000.png").read_bytes())
    (root / "__MACOSX").mkdir()
    result = run_command("check", root, "--json")
    summary = json.loads(result.stdout)
    assert (result.status, summary["classes"]) == (0, {"amber": 18, "blue": 6, "clover": 1})
    assert [summary[key] for key in ("labeled", "unlabeled", "val", "test", "imbalance_ratio")] == [25, 36, 4, 15, 18]
    names = [Path(issue["path"]).name for issue in summary["problems"]]
    assert names == ["intact.jpg", "empty.jpg", "truncated.jpg", "copy.png"]
    assert all(name in run_command("check", root).stdout for name in names)

    run = train_run(root)
    assert all(name in run.log.partition("step ")[0] for name in names)
    assert run.read_json("split.json")["labeled_counts"] == [18, 6, 1]
    assert run.results["val"]["recall"]["clover"] is None


def test_check_fails_on_data_that_train_rejects(tmp_path):
    write_images(tmp_path / "data", (3,), 0)
    for result in (run_command("check", "data"), attempt_training("data")):
        assert (result.status, "at least 2 classes" in result.stderr) == (2, True)
    assert "did you mean 'label_column'" in run_command("check", "data", "label_colum=x").stderr


@pytest.mark.parametrize("method", [*IMB_ALGORITHMS.keys(), "remixmatch"])
def test_train_lists_but_never_predicts_a_class_with_only_minority_votes(tmp_path, method):
    write_images(tmp_path, (9, 5, 0), 0, None)
    votes = ["3,0,0"] * 6 + ["2,0,1"] * 3 + ["0,3,0"] * 3 + ["1,2,0"] * 2
    Path("votes.csv").write_text(
        "image,a,b,c\n" + "".join(f"{index:03}.png,{row}\n" for index, row in enumerate(votes))
    )
    if method.startswith(("cossl", "crest", "tras")):
        assert "needs a label in every class, and 'c' has none" in get_training_error("votes.csv", "--method", method)
        return
    run = train_run("votes.csv", "--method", method)
    assert run.results["classes"] == ["a", "b", "c"]
    assert "No usable image is labeled as c" in run.log
    assert {row["label"] for row in read_csv("run/predictions.csv")} <= {"a", "b"}


def read_code_blocks(page, language):
    """Return the text of each fenced code block of `language` in the Markdown file `page`."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def run_commands(text):
    for line in text.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "usb-simis"
        result = run_command(*arguments)
        assert result.status == 0, result.stderr


def test_readme_commands_train_on_the_example_table(stub_hub):
    (table,) = read_code_blocks("README.md", "csv")
    Path("labels.csv").write_text(table)
    for index, row in enumerate(read_csv("labels.csv")):
        Path(row["image"]).parent.mkdir(exist_ok=True)
        size = [(31, 21), (424, 428), (260, 20)][index % 3]
        Image.new("RGB", size, (index * 40, 90, 200)).save(row["image"])
    run_commands(read_code_blocks("README.md", "sh")[-1])
    assert len(read_csv("run/predictions.csv")) == len(read_csv("labels.csv"))


def test_guide_commands_run_as_documented(tmp_path, stub_hub):
    write_images(tmp_path / "export/images", (9, 9, 9), 0, None)
    rows = [
        (f"o{index}", f"images/{index:03}.png", 0, CLASSES[index // 9], "validated" if index % 9 < 4 else "predicted")
        for index in range(27)
    ]
    write_ecotaxa(tmp_path / "export/ecotaxa_export.tsv", rows)
    for block in read_code_blocks("docs/guide.md", "sh"):
        run_commands(block)
    _, *uploaded_rows = read_csv("ecotaxa_predictions.tsv", "\t")
    assert [(row["object_id"], row["object_annotation_category"]) for row in uploaded_rows] == [
        (name, category) for name, _, _, category, status in rows if status == "predicted"
    ]
    exec(read_code_blocks("docs/guide.md", "python")[0], {})
    assert Path("model.onnx").exists()
