"""Joins the rows of a table to the images that the data already lists."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from ...errors import InputError
from ..source import Provenance
from .annotation import Annotation, AnnotationSet
from .splits import HELD_OUT_SPLITS


class ImageResolver:
    """Resolves the image path of a table row to one of `known_paths`, which are below the directory `root`."""

    def __init__(self, known_paths: Iterable[str], root: str) -> None:
        self.known_paths, self.root = set(known_paths), root
        self.paths_by_name: dict[str, list[str]] = defaultdict(list)
        for path in sorted(self.known_paths):
            self.paths_by_name[os.path.basename(path)].append(path)

    def resolve_path(self, row: Annotation) -> str:
        """Return the known path that `row` refers to, or else `row.path`.

        Raises InputError if `row` has a label and matches several paths.
        """
        if row.path in self.known_paths:
            return row.path
        candidates = self.paths_by_name.get(os.path.basename(row.path), [])
        if os.path.isfile(row.path):
            # The table may name the image through a link, or in the project's previous location.
            candidates = [path for path in candidates if self._has_same_suffix(row.path, path)] or candidates[:1]
            return next((path for path in candidates if _has_same_content(row.path, path)), row.path)
        raw_path = os.path.normpath(row.raw_path.replace("\\", "/"))
        if (path_from_root := os.path.normpath(os.path.join(self.root, raw_path))) in self.known_paths:
            return path_from_root
        if os.path.isabs(raw_path) or raw_path.startswith(os.pardir) or raw_path[1:2] == ":":
            matches = [path for path in candidates if self._has_same_suffix(raw_path, path)]
            matches = [path for path in matches if len(path) == max(map(len, matches))]
        else:
            matches = [path for path in candidates if path.endswith(os.sep + raw_path)]
        if len(matches) > 1 and row.votes:
            raise InputError(
                f"{row.source_location}: '{row.raw_path}' matches both {matches[0]} and {matches[1]}. "
                f"Give its path from {self.root}"
            )
        return matches[0] if len(matches) == 1 else row.path

    def _has_same_suffix(self, row_path: str, known_path: str) -> bool:
        """Return whether `row_path` ends with the components of `known_path` that are below the root."""
        return row_path.endswith(os.sep + known_path.removeprefix(self.root).lstrip(os.sep))


def _has_same_content(first_path: str, second_path: str) -> bool:
    try:
        return filecmp.cmp(first_path, second_path, shallow=False)
    except OSError:
        return False


def add_unlisted_images(annotations: AnnotationSet, root: str, images: list[Annotation]) -> AnnotationSet:
    """Join the `annotations` of the table in the directory `root` to its `images`, and add the rest as unlabeled."""
    split_names = {image.path: image.split_name for image in images}
    resolver, entries = ImageResolver(split_names, root), []
    for row in annotations.entries:
        path = resolver.resolve_path(row)
        split_name = row.split_name if row.has_explicit_split else split_names.get(path, row.split_name)
        entries.append(row._replace(path=path, split_name=split_name))
    listed_paths = {entry.path for entry in entries} | {issue.path for issue in annotations.issues}
    unlisted = [image for image in images if image.path not in listed_paths]
    notes = [f"{len(unlisted)} images in {root} are in no table, so they have no label"] if unlisted else []
    return replace(annotations, entries=entries + unlisted, notes=annotations.notes + notes)


def apply_extra_labels(
    base: AnnotationSet, extra: AnnotationSet, root: str, trusts_split_column: bool
) -> AnnotationSet:
    """Return the annotations with further labels added or substituted. A row with no label changes no label.

    Args:
        base: The annotations so far.
        extra: The annotations of one table of `extra_labels`.
        root: The directory of the data, against which the paths of `extra` are also resolved.
        trusts_split_column: Whether `extra` may move a held-out image to the training split.

    Raises:
        InputError: If no labeled row of `extra` names an existing file, or if it moves an image and may not.
    """
    base_entries = {entry.path: entry for entry in base.entries}
    unbiased_paths = {entry.path for entry in base.entries if entry.votes and entry.provenance == Provenance.DATASET}
    resolver = ImageResolver([*base_entries, *(issue.path for issue in base.issues)], root)
    resolved_paths = {row.path: resolver.resolve_path(row) for row in extra.entries}
    labeled_rows = [row for row in extra.entries if row.votes]
    if labeled_rows and not any(os.path.isfile(resolved_paths[row.path]) for row in labeled_rows):
        first_row = labeled_rows[0]
        raise InputError(
            f"{first_row.source_location}: there is no such file as '{first_row.raw_path}', and no other row with "
            f"a label has one. Give file names with extensions, or paths from the table's directory or from {root}"
        )
    added_rows, metadata_updates = [], {}
    for row in extra.entries:
        row = row._replace(path=resolved_paths[row.path])
        if previous := base_entries.get(row.path):
            split_name = row.split_name if row.has_explicit_split else previous.split_name
            if previous.split_name in HELD_OUT_SPLITS and split_name == "train" and not trusts_split_column:
                raise InputError(
                    f"{row.source_location} assigns {row.path} to training, and the data assigns it to "
                    f"{previous.split_name}. Set split_column to the table's column if that is right, or to False"
                )
            row = row._replace(
                split_name=split_name,
                group=row.group or previous.group,
                # A correction does not change how the image was sampled.
                provenance=Provenance.DATASET if row.path in unbiased_paths else row.provenance,
            )
        if not previous or (row.votes and (row.overrides_label or not previous.votes)):
            added_rows.append(row)
        else:
            metadata_updates[row.path] = row
    replaced_paths = {row.path for row in added_rows}
    kept_entries = [
        entry._replace(split_name=update.split_name, group=update.group)
        if (update := metadata_updates.get(entry.path))
        else entry
        for entry in base.entries
        if entry.path not in replaced_paths
    ]
    base_names = base.collect_class_names()
    cluster_labels = {resolved_paths[path]: name for path, name in extra.cluster_labels.items()}
    return AnnotationSet(
        entries=kept_entries + added_rows,
        issues=[issue for issue in base.issues if issue.path not in replaced_paths] + extra.issues,
        notes=base.notes + extra.notes,
        is_vote_table=base.is_vote_table or extra.is_vote_table,
        cluster_labels=base.cluster_labels | cluster_labels,
        user_entered_names=(base.user_entered_names | extra.user_entered_names)
        - (base_names - base.user_entered_names),
        added_class_names=base.added_class_names | (extra.collect_class_names() - base_names if base_names else set()),
    )
