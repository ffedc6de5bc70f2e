"""Writes a gallery: a directory with a table of each image's cluster, a page, and a table for naming the clusters."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..data.decoding import ResizeSpec
from ..data.readers.clusters import CLUSTER_NAMES_CSV, CLUSTERS_CSV, CLUSTERS_JSON
from ..data.source import ImageLike
from ..functional.cluster_metrics import ClusterAssignments, Clustering, find_disputed_images
from ..runs.csv_io import PREDICTED_LABEL_COLUMN, open_csv_output, write_rows
from ..runs.directory import RunDirectory
from ..runs.ownership import is_replaceable
from .ring_plot import build_ring_plot
from .run_report import get_template_environment
from .thumbnails import THUMBNAIL_SIZE, encode_thumbnails

_PAGE = "index.html"
_TYPICAL_COUNT, _BORDERLINE_COUNT = 8, 4
_MAX_LISTED_CLASSES, _MIN_LISTED_FRACTION = 4, 0.005
# Thumbnails are smaller if there are many, so that the page stays near 10 MB.
_SMALL_THUMBNAIL_SIZE, _MAX_FULL_SIZE_THUMBNAILS = 56, 2_000


@dataclass(frozen=True)
class GalleryData:
    """The N images of a gallery, and the outputs of a model with K classes for them.

    Attributes:
        root: The directory that `names` are relative to, or "" if the images are not files.
        names: Each image's name in the outputs.
        images: The images, from which thumbnails are made.
        classes: The K class names.
        cluster_classes: The class index of each cluster.
        assignments: Each image's cluster, confidence and ambiguity.
        probabilities: (N, K) predicted probabilities.
        votes: (N, K) votes. A label is one vote, and an image may have none.
        resize_spec: How the model decodes images.
        failures: The name and the error of each further image that could not be read.
    """

    root: str
    names: Sequence[str]
    images: Sequence[ImageLike]
    classes: Sequence[str]
    cluster_classes: NDArray[np.int64]
    assignments: ClusterAssignments
    probabilities: NDArray[np.float32]
    votes: NDArray[np.float32]
    resize_spec: ResizeSpec
    failures: Sequence[tuple[str, str]] = ()


class _Composition(NamedTuple):
    """A cluster's largest classes with their mean fractions, and the consistency of its images with those means."""

    top_classes: list[tuple[str, float]]
    consistency: float


@dataclass(frozen=True)
class _ClusterEntry:
    """A cluster's section of the page. `voted` describes only the `voted_count` images that have votes."""

    cluster: int
    class_name: str
    size: int
    ambiguity: float
    predicted: _Composition
    voted: _Composition
    voted_count: int
    typical_indices: list[int]
    borderline_indices: list[int]


def can_write_gallery(output_directory: Path, input_paths: Sequence[str] = ()) -> bool:
    """Return whether a gallery in `output_directory` would replace nothing but an earlier, unedited gallery.

    A gallery that contains one of `input_paths` is never replaced.
    """
    if not (output_directory / CLUSTERS_JSON).exists():
        return not any((output_directory / name).exists() for name in (CLUSTERS_CSV, CLUSTER_NAMES_CSV, _PAGE))
    if any(Path(path).resolve().parent == output_directory.resolve() for path in input_paths):
        return False
    return all(is_replaceable(path) for path in output_directory.iterdir() if path.suffix in (".csv", ".tsv", ".xlsx"))


def write_gallery(output_directory: Path, gallery: GalleryData) -> Path:
    """Write the files of `gallery` into `output_directory`, and return the path of its page."""
    directory = RunDirectory(output_directory)
    clustering = Clustering(gallery.assignments.clusters, len(gallery.cluster_classes))
    entries, has_votes = _build_cluster_entries(gallery, clustering), gallery.votes.any(1)
    ring_plot = None
    if find_disputed_images(gallery.votes).any():
        ring_plot = build_ring_plot(gallery.votes[has_votes], clustering.clusters[has_votes], gallery.classes)
    template = get_template_environment().get_template("gallery.html")
    page = template.render(
        name=output_directory.resolve().name,
        gallery=gallery,
        clustering=clustering,
        entries=entries,
        thumbnails=_encode_entry_thumbnails(gallery, entries),
        ring_plot=ring_plot,
        voted_count=int(has_votes.sum()),
        cluster_names_file=CLUSTER_NAMES_CSV,
    )
    root = gallery.root and os.path.relpath(Path(gallery.root).resolve(), output_directory.resolve())
    directory.write_json(
        CLUSTERS_JSON, {"root": root, "count": clustering.cluster_count, **clustering.summarize_usage()}
    )
    _write_image_table(directory / CLUSTERS_CSV, gallery)
    if gallery.root:
        rows = ((str(entry.cluster), None, entry.class_name, entry.size) for entry in entries)
        with open_csv_output(directory / CLUSTER_NAMES_CSV) as file:
            write_rows(file, chain([("cluster", "label", "suggestion", "size")], rows))
    directory.write_text(_PAGE, page)
    return directory / _PAGE


def _write_image_table(path: Path, gallery: GalleryData) -> None:
    clusters, confidences, ambiguities = (values.tolist() for values in gallery.assignments)
    class_names = [gallery.classes[label] for label in gallery.probabilities.argmax(1)]
    with open_csv_output(path) as file:
        write_rows(file, [("image", "cluster", "confidence", "label", "ambiguity", "error", PREDICTED_LABEL_COLUMN)])
        columns = map(str, clusters), confidences, class_names, ambiguities, [None] * len(clusters), class_names
        write_rows(file, zip(gallery.names, *columns, strict=True))
        write_rows(file, ((name, None, None, None, None, error, None) for name, error in gallery.failures))


def _build_cluster_entries(gallery: GalleryData, clustering: Clustering) -> list[_ClusterEntry]:
    """Return an entry for each cluster that has images, ordered by class and then by descending size."""
    has_votes = gallery.votes.any(1)
    votes, voted_clustering = (
        gallery.votes[has_votes],
        Clustering(clustering.clusters[has_votes], clustering.cluster_count),
    )
    predicted = _compute_compositions(clustering, gallery.probabilities, gallery.classes)
    voted = _compute_compositions(voted_clustering, votes / votes.sum(1, keepdims=True), gallery.classes)
    ambiguities = clustering.compute_means(gallery.assignments.ambiguity)
    # The images of each cluster, in descending order of confidence.
    indices = np.split(
        np.lexsort((-gallery.assignments.confidence, clustering.clusters)), np.cumsum(clustering.sizes)[:-1]
    )
    return [
        _ClusterEntry(
            cluster=cluster,
            class_name=gallery.classes[gallery.cluster_classes[cluster]],
            size=len(indices[cluster]),
            ambiguity=ambiguities[cluster],
            predicted=predicted[cluster],
            voted=voted[cluster],
            voted_count=int(voted_clustering.sizes[cluster]),
            typical_indices=indices[cluster][:_TYPICAL_COUNT].tolist(),
            borderline_indices=indices[cluster][_TYPICAL_COUNT:][-_BORDERLINE_COUNT:].tolist(),
        )
        for cluster in np.lexsort((-clustering.sizes, gallery.cluster_classes)).tolist()
        if clustering.sizes[cluster]
    ]


def _compute_compositions(
    clustering: Clustering, probabilities: NDArray[np.floating], classes: Sequence[str]
) -> list[_Composition]:
    consistencies = clustering.compute_means(clustering.compute_consistency(probabilities))
    compositions = []
    for fractions, consistency in zip(clustering.compute_means(probabilities), consistencies, strict=True):
        labels = np.argsort(-fractions, kind="stable")[:_MAX_LISTED_CLASSES]
        labels = labels[fractions[labels] >= _MIN_LISTED_FRACTION]
        compositions.append(_Composition([(classes[label], float(fractions[label])) for label in labels], consistency))
    return compositions


def _encode_entry_thumbnails(gallery: GalleryData, entries: list[_ClusterEntry]) -> dict[int, str]:
    """Return the thumbnail of each image that `entries` show, by image index."""
    indices = [index for entry in entries for index in entry.typical_indices + entry.borderline_indices]
    size = THUMBNAIL_SIZE if len(indices) <= _MAX_FULL_SIZE_THUMBNAILS else _SMALL_THUMBNAIL_SIZE
    thumbnails = encode_thumbnails((gallery.images[index] for index in indices), size, gallery.resize_spec)
    return dict(zip(indices, thumbnails, strict=True))
