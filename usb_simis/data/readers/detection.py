"""Detects the format of a file or directory, and calls its reader."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...errors import InputError
from ...settings.schema import TableSettings
from ..source import DataIssue
from . import clusters, dcic, ecotaxa
from .annotation import AnnotationSet, normalize_class_name
from .class_directories import list_unlabeled_images, read_class_directories
from .file_listing import PathParts, is_image, walk_files
from .label_files import reject_unread_label_files
from .label_table import is_suggestions_table, read_table
from .matching import add_unlisted_images, apply_extra_labels
from .predictions import is_predictions_table, read_predictions
from .splits import DirectoryTree
from .table_reader import TABLE_SUFFIXES, MissingColumnError, TableReader

# The files that are read automatically at the top level of a data directory.
_LABEL_FILE_NAMES = {
    dcic.FILE_NAME,
    *(f"{stem}{suffix}" for stem in ("labels", "votes") for suffix in TABLE_SUFFIXES if suffix != ".txt"),
}


def resolve_existing_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` as an absolute path, so that each file has one name. Raises InputError if it does not exist."""
    absolute_path = Path(os.path.abspath(os.path.expanduser(path)))
    if not os.path.exists(absolute_path):
        raise InputError(f"there is no file or directory at {path}")
    return absolute_path


def check_is_table(file: Path) -> None:
    """Raise InputError if the suffix of `file` is that of an archive, an image or an unsupported spreadsheet."""
    if file.suffix.lower() in (".zip", ".xls", ".ods") or is_image(file.name):
        raise InputError(f"{file} is not a directory, nor a table in CSV, TSV or XLSX. Unpack it, or save it as one")


def read_file(file: Path, settings: TableSettings) -> AnnotationSet:
    """Read `file` with `settings`, as DCIC votes, an EcoTaxa export, cluster names, predictions or a label table."""
    if file.suffix.lower() == ".json":
        return dcic.read_annotations(file)
    check_is_table(file)
    if ecotaxa.is_export_name(file.name):
        return ecotaxa.read_exports([file], settings)
    try:
        table = TableReader(file, settings.image_column, settings)
    except MissingColumnError:
        if clusters.is_cluster_names_table(file):
            return clusters.read_named_clusters(file, settings)
        raise
    if is_predictions_table(table):
        return read_predictions(table)
    return ecotaxa.read_exports([file], settings) if ecotaxa.is_export(table) else read_table(table, settings)


def read_data(path: Path, settings: TableSettings) -> AnnotationSet:
    """Read the table at `path`, or the directory and its tables. `settings.extra_labels` override their labels.

    Raises InputError if the format is ambiguous, or if no table has a column that `settings` name.
    """
    is_directory = path.is_dir()
    extra_tables = [
        _read_extra_labels(resolve_existing_path(file), settings, is_directory) for file in settings.extra_labels
    ]
    if is_directory:
        annotations = _read_directory(path, settings, extra_tables)
    else:
        annotations = _assign_splits_by_directory(read_file(path, settings), settings)
    root = str(path if is_directory else path.parent)
    group_column, split_column = settings.group_column, settings.split_column
    for extra_table in extra_tables:
        annotations = apply_extra_labels(annotations, extra_table, root, trusts_split_column=split_column is not None)
    if group_column and not any(entry.group for entry in annotations.entries):
        raise InputError(f"group_column is '{group_column}', and no table of {path} has values in such a column")
    if split_column and split_column != "False" and not any(entry.has_explicit_split for entry in annotations.entries):
        raise InputError(f"split_column is '{split_column}', and no table of {path} has values in such a column")
    return annotations


def _read_extra_labels(file: Path, settings: TableSettings, is_data_directory: bool) -> AnnotationSet:
    """Read one of `extra_labels`.

    The column settings describe the data's main table. They apply to `file` only if the data is a directory, and
    `file` does not have this package's standard columns.
    """
    if settings.image_column or settings.label_column or settings.votes or settings.sheet:
        defaults = settings.model_copy(update=dict.fromkeys(("image_column", "label_column", "votes", "sheet")))
        if not is_data_directory or _has_standard_columns(file, defaults):
            settings = defaults
    return read_file(file, settings)


def _has_standard_columns(file: Path, settings: TableSettings) -> bool:
    with suppress(InputError):
        table = TableReader(file, None, settings)
        return table.column_names == ["image", "label"] or is_suggestions_table(table) or is_predictions_table(table)
    return False


def _assign_splits_by_directory(annotations: AnnotationSet, settings: TableSettings) -> AnnotationSet:
    """Hold out the images in a validation or test directory, unless a column of the table states their split."""
    directories = {os.path.dirname(entry.path) for entry in annotations.entries if os.path.isabs(entry.path)}
    if len(directories) < 2:
        return annotations
    root = os.path.commonpath(directories)
    relative_parts = {directory: Path(directory).relative_to(root).parts for directory in directories}
    tree = DirectoryTree(relative_parts.values(), settings.split_directories, annotations.collect_class_names())
    split_names = {directory: tree.parse_directory(parts).split_name for directory, parts in relative_parts.items()}
    entries, moved_paths = [], set()
    for entry in annotations.entries:
        split_name = split_names.get(os.path.dirname(entry.path))
        if split_name and split_name != entry.split_name and not entry.has_explicit_split:
            entry = entry._replace(split_name=split_name)
            moved_paths.add(entry.path)
        entries.append(entry)
    if not moved_paths:
        return annotations
    note = f"{len(moved_paths)} images are held out by their directory names. Set split_directories to change that"
    return replace(annotations, entries=entries, notes=[*annotations.notes, note])


def _read_directory(root: Path, settings: TableSettings, extra_tables: list[AnnotationSet]) -> AnnotationSet:
    """List the images below `root`, labeled by its own tables, by its class directories, or not at all."""
    issues: list[DataIssue] = []
    files = list(walk_files(str(root), issues.append))
    images = [file for file in files if is_image(file[-1])]
    directories = {file[:-1] for file in images}
    tree = DirectoryTree(directories, settings.split_directories)
    extra_paths = list(map(resolve_existing_path, settings.extra_labels))
    table_paths = [] if tree.has_training_classes() else _find_tables(root, files, extra_paths)
    used_paths = set(map(str, [*table_paths, *extra_paths]))
    other_files = [file for file in files if not is_image(file[-1]) and os.path.join(root, *file) not in used_paths]

    if table_paths:
        is_export = ecotaxa.is_export_name(table_paths[0].name)
        annotations = ecotaxa.read_exports(table_paths, settings) if is_export else read_file(table_paths[0], settings)
        tree = DirectoryTree(directories, settings.split_directories, annotations.collect_class_names())
        annotations = add_unlisted_images(annotations, str(root), list_unlabeled_images(root, images, tree))
    else:
        user_tables = [table for table in extra_tables if not table.is_model_output]
        table_labels = {name for table in user_tables for name in table.collect_class_names()}
        has_class_directories = not user_tables or settings.class_depth or _are_directories_classes(tree, table_labels)
        tree = DirectoryTree(directories, settings.split_directories, table_labels)
        if has_class_directories:
            annotations = _read_directory_labels(root, images, other_files, tree, settings)
        else:
            note = f"No directory in {root} is named as a class, so only the tables give labels"
            annotations = AnnotationSet(list_unlabeled_images(root, images, tree), notes=[note])
    for file in other_files:
        is_table = file[-1].lower().endswith(TABLE_SUFFIXES)
        hint = "; if it contains labels, pass it as --data or --labels" if is_table else ""
        issues.append(DataIssue(os.path.join(root, *file), f"not a supported image format{hint}"))
    return replace(annotations, issues=annotations.issues + issues)


def _find_tables(root: Path, files: list[PathParts], extra_paths: list[Path]) -> list[Path]:
    """Return the directory's EcoTaxa exports, or else its one table of labels, if it has either."""
    if exports := [root.joinpath(*file) for file in files if ecotaxa.is_export_name(file[-1])]:
        return exports
    paths = [root / file[0] for file in files if len(file) == 1 and file[0].lower() in _LABEL_FILE_NAMES]
    # The output of `predict` is read as labels only if the user passes it explicitly.
    paths = [path for path in paths if path not in extra_paths and not _is_predictions_file(path)]
    if len(paths) > 1:
        raise InputError(f"{root} contains both {paths[0].name} and {paths[1].name}. Pass one of them as the data")
    return paths


def _is_predictions_file(path: Path) -> bool:
    with suppress(InputError):
        return path.suffix.lower() != ".json" and is_predictions_table(TableReader(path))
    return False


def _are_directories_classes(tree: DirectoryTree, table_labels: set[str]) -> bool:
    """Return whether the directories of `tree` are classes. With a table of labels, they are often samples or dates."""
    infos = list(map(tree.parse_directory, tree.directories))
    class_names = {normalize_class_name(info.class_names[0]) for info in infos if info.class_names}
    has_unlabeled_directory = not all(info.is_labeled for info in infos)
    return tree.has_training_classes() or bool(class_names & table_labels or (class_names and has_unlabeled_directory))


def _read_directory_labels(
    root: Path, images: list[PathParts], other_files: list[PathParts], tree: DirectoryTree, settings: TableSettings
) -> AnnotationSet:
    """Label `images` by their directories, or raise InputError if those may not be the classes."""
    tree.reject_ambiguous_directories(bool(tree.table_labels), settings.class_depth is not None)
    annotations = read_class_directories(root, images, tree, settings.class_depth)
    if other_files and settings.class_depth is None:
        classes = {os.path.basename(entry.path): entry.votes[0][0] for entry in annotations.entries if entry.votes}
        reject_unread_label_files(root, other_files, classes, settings)
    return annotations
