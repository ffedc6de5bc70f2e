"""Reads a table of cluster names, together with the files that `usb-simis cluster` wrote in the same directory."""

import json
import os
from pathlib import Path

from ...errors import InputError
from ...settings.schema import TableSettings
from ...text import read_text
from .annotation import Annotation, AnnotationSet, normalize_class_name, resolve_image_path
from .table_reader import TableReader

CLUSTERS_CSV, CLUSTERS_JSON, CLUSTER_NAMES_CSV = "clusters.csv", "clusters.json", "cluster_names.csv"


def is_cluster_names_table(file: Path) -> bool:
    """Return whether `file` is a table with a column `cluster` and no column `image`."""
    try:
        return TableReader(file, "cluster").find_column("image") is None
    except InputError:
        return False


def _normalize_cluster_id(cell: str) -> str:
    """Return the number in `cell` in its shortest form, because a spreadsheet may save 4 as 4.0."""
    try:
        return f"{float(cell):g}"
    except ValueError:
        return cell


def read_cluster_names(file: Path, settings: TableSettings | None = None) -> dict[str, str]:
    """Return the name of each named cluster in the table `file`, by cluster ID. `settings` give its encoding.

    Raises InputError if there is no column of names, or if a cluster has two names.
    """
    table = TableReader(file, "cluster", settings)
    name_column = table.find_any_column({"label", "name", "class"})
    if name_column is None:
        raise InputError(f"{file} needs a column 'label' beside 'cluster'")
    names: dict[str, str] = {}
    for location, cells in table.iter_rows():
        cluster_id, name = (
            _normalize_cluster_id(cells[table.image_column_index]),
            normalize_class_name(cells[name_column]),
        )
        if name and names.setdefault(cluster_id, name) != name:
            raise InputError(f"{location}: cluster {cluster_id} is named both '{names[cluster_id]}' and '{name}'")
    return names


def read_named_clusters(file: Path, settings: TableSettings) -> AnnotationSet:
    """Return the clustered images, with the cluster names in the table `file` as their `cluster_labels`.

    `settings` give the table's encoding. Raises InputError if the cluster files are missing or do not match it.
    """
    names = read_cluster_names(file, settings)
    if not names:
        raise InputError(f"{file} names no cluster. Fill in its column 'label'")
    assignments_path, summary_path = file.with_name(CLUSTERS_CSV), file.with_name(CLUSTERS_JSON)
    if not (assignments_path.is_file() and summary_path.is_file()):
        raise InputError(
            f"{file} names clusters, so it must stay beside the {CLUSTERS_CSV} and {CLUSTERS_JSON} that list them"
        )
    try:
        summary = json.loads(read_text(summary_path))
        root, cluster_count = os.path.join(file.parent, summary["root"]), summary["count"]
    except ValueError, KeyError, TypeError:
        raise InputError(f"{summary_path} is corrupt") from None
    if unknown_ids := names.keys() - set(map(str, range(cluster_count))):
        raise InputError(
            f"{file}: there is no cluster '{min(unknown_ids)}'; they are numbered 0 to {cluster_count - 1}"
        )
    table = TableReader(assignments_path)
    cluster_column = table.find_column("cluster")
    if cluster_column is None:
        raise InputError(f"{assignments_path} has no column 'cluster'")
    note = f"Read {file} as the names of {len(names)} clusters"
    annotations = AnnotationSet([], notes=[note], is_model_output=True)
    for location, cells in table.iter_rows():
        raw_path, cluster_id = cells[table.image_column_index], _normalize_cluster_id(cells[cluster_column])
        path = resolve_image_path(root, raw_path)
        if cluster_id:
            annotations.entries.append(Annotation(path, source_location=location, raw_path=raw_path))
        if cluster_id in names:
            annotations.cluster_labels[path] = names[cluster_id]
    return annotations
