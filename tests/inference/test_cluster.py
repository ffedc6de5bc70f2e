"""The `cluster` command, the gallery, and training with votes or named clusters."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file
from support import attempt_training, get_training_error, read_csv, run_command, train_run

import usb_simis
from usb_simis.data.decoding import ResizeSpec
from usb_simis.functional.cluster_metrics import ClusterAssignments
from usb_simis.reports.gallery import GalleryData, write_gallery
from usb_simis.reports.ring_plot import compute_ring_coordinates
from usb_simis.testing.toy_runs import CLASSES, CONVERGING_RUN, generate_images, write_dataset, write_images

HTML_INJECTION = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def foc_run_path(data, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
        return train_run(
            data, "--method", "fixmatch_foc", out=tmp_path_factory.mktemp("foc") / "run", **CONVERGING_RUN
        ).path


def write_votes(votes, get_split_name=lambda index: "train"):
    """Write one image for each row of `votes`, and a table of those rows. Return the table's path."""
    write_images(Path("images"), [len(votes)], 0, None)
    rows = [f"images/{index:03}.png,{get_split_name(index)},{row}" for index, row in enumerate(votes)]
    Path("votes.csv").write_text("\n".join(["image,split,rater1,rater2", *rows]))
    return "votes.csv"


def name_clusters(directory, get_name):
    """Label each cluster with `get_name(row)`, in the CSV dialect of a European spreadsheet. Return the path."""
    rows = read_csv(f"{directory}/cluster_names.csv")
    lines = [f"{row['cluster']}.0;{get_name(row)}" for row in rows]
    Path(directory, "cluster_names.csv").write_text("\r\n".join(["Cluster;Label", *lines]), encoding="utf-8-sig")
    return f"{directory}/cluster_names.csv"


def test_cluster_writes_a_row_per_image_and_an_entry_per_cluster(foc_run_path, tmp_path):
    root = write_dataset(tmp_path / "data")
    (root / "unlabeled/empty.jpg").touch()
    assert run_command("cluster", foc_run_path, root, "--out", "gallery").stdout.strip() == "gallery/index.html"
    *rows, failed_row = read_csv("gallery/clusters.csv")
    assert list(failed_row) == ["image", "cluster", "confidence", "label", "ambiguity", "error", "predicted_label"]
    assert (failed_row["image"], failed_row["cluster"], "unreadable" in failed_row["error"]) == (
        "unlabeled/empty.jpg",
        "",
        True,
    )
    expected_labels = {row.image: row.label for row in usb_simis.predict(foc_run_path, root) if not row.error}
    assert {row["image"]: row["label"] for row in rows} == expected_labels
    training_clusters = {row["image"]: row["cluster"] for row in read_csv(foc_run_path / "clusters/clusters.csv")}
    assert {row["image"]: row["cluster"] for row in rows} == training_clusters
    assert all(0 <= float(row[key]) <= 1 for row in rows for key in ("confidence", "ambiguity"))
    page = Path("gallery/index.html").read_text()
    for cluster in read_csv("gallery/cluster_names.csv"):
        assert int(cluster["size"]) == sum(row["cluster"] == cluster["cluster"] for row in rows)
        assert f"Cluster {cluster['cluster']}: {cluster['suggestion']}" in page
    assert "Labels of" in page


def test_cluster_names_label_only_unlabeled_training_images(foc_run_path, data):
    usb_simis.load(foc_run_path).cluster(data, "gallery")
    names_path = name_clusters("gallery", lambda row: "=new" if row["suggestion"] == "blue" else "")
    second_run = train_run(data, "--labels", names_path)
    split = second_run.read_json("split.json")
    assert dict(zip(split["classes"], split["labeled_counts"], strict=True)) == {
        "=new": 12,
        "amber": 18,
        "blue": 6,
        "clover": 3,
    }
    assert second_run.results["test"]["recall"]["=new"] is None
    assert "you have edited" in run_command("cluster", foc_run_path, data, "--out", "gallery").stderr
    Path(names_path).write_text("cluster,label\n99,x")
    assert "no cluster '99'" in run_command("check", data, "--labels", names_path).stderr
    Path(names_path).rename("moved.csv")
    assert "must stay beside" in run_command("check", data, "--labels", "moved.csv").stderr


def test_cluster_names_do_not_override_class_directories(foc_run_path, data):
    usb_simis.load(foc_run_path).cluster(data / "train", "gallery")
    assert "names no cluster" in run_command("check", data / "train", "--labels", "gallery/cluster_names.csv").stderr
    result = run_command("check", data / "train", "--labels", name_clusters("gallery", lambda _: "new"), "--json")
    assert json.loads(result.stdout)["classes"] == {"amber": 18, "blue": 6, "clover": 3}


def test_overwrite_keeps_a_gallery_with_named_clusters(data):
    train_run(data, "--method", "fixmatch_foc")
    names_path, cluster_table = (
        name_clusters("run/clusters", lambda _: "blue"),
        Path("run/clusters/clusters.csv").read_text(),
    )
    second_run = train_run(data, "--method", "foc", "--labels", names_path, "--overwrite")
    assert second_run.read_json("split.json")["labeled_counts"] == [18, 42, 3]
    assert Path("run/clusters/clusters.csv").read_text() == cluster_table
    assert 'href="clusters_2/index.html"' in Path("run/report.html").read_text()


def test_cluster_rejects_a_model_without_heads_and_a_foreign_directory(foc_run_path, trained_run, data):
    assert "Use --method fixmatch_foc" in run_command("cluster", trained_run.path, data, "--out", "gallery").stderr
    Path("site").mkdir()
    Path("site/index.html").write_text("user content")
    assert run_command("cluster", foc_run_path, data, "--out", "site").status == 2
    assert (Path("site/index.html").read_text(), Path("gallery").exists()) == ("user content", False)


def test_foc_rejects_classes_without_labels():
    assert "less agreement than vote_agreement" in get_training_error(write_votes(["a,b"] * 4), "--method", "foc")
    write_images(Path("data/unlabeled"), [4], 0, None)
    for name in "ab":
        Path("data", name).mkdir()
        Path("data", name, "empty.png").touch()
    assert "needs at least 2 classes with labels" in get_training_error("data", "--method", "foc")


def test_check_normalizes_no_break_spaces_in_class_names():
    table = write_votes(["big egg,big\N{NO-BREAK SPACE}egg", "b,b"])
    assert json.loads(run_command("check", table, "--json").stdout)["classes"] == {"b": 1, "big egg": 1}


def test_check_merges_pools_and_caps_classes():
    table = write_votes(["a1,a2"] * 5 + ["a1,b"] * 2 + ["b,b"] * 3 + ["c,d", "d,d"])

    def get_class_counts(*assignments):
        return json.loads(run_command("check", table, *assignments, "--json").stdout)["classes"]

    merge = "merge_classes={a: a*}"
    assert get_class_counts() == {"a1": 0, "a2": 0, "b": 3, "c": 0, "d": 1}
    assert get_class_counts(merge, "keep_classes=2") == {"a": 5, "b": 3, "no fit": 2}
    assert get_class_counts(merge, "keep_classes=[b]", "max_labels=4") == {"b": 3, "no fit": 4}
    assert "did you mean 'a1'" in run_command("check", table, "merge_classes={a: [a11]}").stderr
    assert "to both 'a' and 'x'" in run_command("check", table, "merge_classes={a: a*, x: a1}").stderr
    assert "keep_classes: unknown class 'e'" in run_command("check", table, "keep_classes=e").stderr
    assert "apply to --data" in get_training_error(None, "demo", keep_classes=2)


def test_held_out_votes_affect_metrics_but_not_weights():
    def get_split_name(index):
        return "test" if index >= 12 else "train"

    votes, runs = ["a1,a2"] * 4 + ["b,b"] * 4 + ["a1,b"] * 4, []
    for name, held_out in (("x", ["a1,a1", "a2,a2", "b,b"]), ("y", ["b,b", "b,", "a1,a2"])):
        table = write_votes(votes + held_out, get_split_name)
        runs.append(train_run(table, "--method", "fixmatch_foc", "merge_classes={a: a*}", out=name))
    weights = [load_file(run.path / "model.safetensors")["net.foc.centres"] for run in runs]
    assert (weights[0] == weights[1]).all()
    metrics, evaluation = runs[1].results["test"], json.loads(run_command("evaluate", "y", table, "--json").stdout)
    assert metrics["kl"] == pytest.approx(evaluation["kl"], abs=1e-4)
    assert metrics["clusters"] == evaluation["clusters"]
    assert run_command("cluster", "y", table, "--out", "gallery").status == 0
    assert 'id="ring"' in Path("gallery/index.html").read_text()


def test_plankton_config_reads_the_classes_of_the_foc_supplement():
    kept_classes = ["Bubbles", "Trichodesmium Tuft", "Trichodesmium Puff", "Collodaria black", "Collodaria globule"]
    votes = [
        f"{name},{name}" for name in (*kept_classes, "Crust copepod", "Shrimp like", "Rhizaria Phaeodaria Leg", "Other")
    ]
    table = write_votes([*votes, "Detritus compact,Detritus feces like", "Bubbles,Other"])
    result = attempt_training(table, "paper/foc_plankton", net="small_cnn", batch_size=30, num_train_iter=2, epoch=1)
    assert result.status == 0, result.stderr
    assert json.loads(Path("run/split.json").read_text())["labeled_counts"] == [1] * 10


def test_ring_coordinates_put_a_tie_between_opposite_classes_at_the_center():
    unanimous, tied = compute_ring_coordinates(np.array([[0, 5, 0, 0], [2, 0, 2, 0]]))
    assert abs(tied) < 1e-9
    assert (0.86 <= abs(unanimous) <= 1, abs(np.angle(unanimous, deg=True) - 90) <= 36) == (True, True)


def test_gallery_renders_30000_images_and_600_clusters_in_a_browser(browser):
    rng, pixels = np.random.default_rng(0), generate_images([20, 20, 20])[0]
    classes, clusters = [HTML_INJECTION, "=1+1", *CLASSES], np.arange(30_000) % 600
    probabilities = rng.dirichlet([0.2] * 5, 30_000)
    assignments = ClusterAssignments(clusters, rng.random(30_000), rng.random(30_000))
    names = [f"{HTML_INJECTION}{index}.png" for index in range(30_000)]
    images, votes = [pixels[cluster % 60] for cluster in clusters], rng.multinomial(10, probabilities)
    gallery = GalleryData(
        "data", names, images, classes, np.arange(600) % 5, assignments, probabilities, votes, ResizeSpec(16)
    )
    url = write_gallery(Path("gallery"), gallery).absolute().as_uri()
    page, events = browser.new_page(viewport={"width": 420, "height": 800}), []
    for event in ("request", "dialog", "pageerror", "console"):
        page.on(event, lambda payload: events.append(getattr(payload, "url", payload)))
    page.goto(url)

    assert events == [url]
    assert Path("gallery/index.html").stat().st_size < 15e6
    assert page.evaluate("document.documentElement.scrollWidth") <= 420
    assert (page.locator(".cluster").count(), page.locator("#ring path").count()) == (600, 600)
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 600 * 12
    page.locator("#ring a").last.dispatch_event("click")
    entry = page.locator(".cluster:target")
    assert entry.bounding_box()["y"] < 800
    assert "Cluster 599: clover 50 images" in entry.inner_text()
    assert HTML_INJECTION in page.locator("#cluster-0 h3").inner_text()
    indices = np.flatnonzero(clusters == 599)
    most_confident_index = indices[assignments.confidence[indices].argmax()]
    assert entry.locator(".typical img").first.get_attribute("alt") == names[most_confident_index]
    assert {row["label"] for row in read_csv("gallery/clusters.csv")} == {HTML_INJECTION, "'=1+1", *CLASSES}
