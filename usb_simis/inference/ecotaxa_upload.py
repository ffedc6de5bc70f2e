"""Writes predictions as a file that EcoTaxa imports."""

import csv
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, tee
from pathlib import Path

from ..data.readers import ecotaxa
from ..errors import InputError
from ..runs.ownership import is_unedited_output
from ..settings.schema import TableSettings
from .inputs import find_ecotaxa_exports, list_images
from .model import Model
from .prediction import track_progress
from .writers import PredictionCounter, open_output

logger = logging.getLogger(__name__)

ECOTAXA_NAME = re.compile(r"ecotaxa_[^A-Z]*\.tsv")  # The file names that EcoTaxa imports.
_COLUMNS = ("img_file_name", "img_rank", "object_annotation_category", "object_annotation_status")
_CATEGORY_ID_COLUMN = "object_annotation_category_id"
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif")
_MAX_FIELD_LENGTH = 250
_MAX_PARENT_LEVELS = 3


def write_ecotaxa(model: Model, source: Path, output_path: Path, settings: TableSettings) -> PredictionCounter:
    """Write to `output_path` the prediction of `model` for each object of `source` that is not validated or discarded.

    If `source` belongs to no export, each image is a new object. Tables are read with `settings`. Raises `InputError`
    if EcoTaxa would reject the file's name or a class name, or if no object is left to predict.
    """
    if not ECOTAXA_NAME.fullmatch(output_path.name):
        raise InputError(f"EcoTaxa needs a lower-case name of the form ecotaxa_*.tsv, and not {output_path.name}")
    if long_names := [name for name in model.classes if len(name) > _MAX_FIELD_LENGTH]:
        raise InputError(f"EcoTaxa takes at most {_MAX_FIELD_LENGTH} characters, and class '{long_names[0]}' has more")
    exports, selected_paths = _read_exports(source, settings)
    export_rows = list(chain.from_iterable(exports.values()))
    pending_rows, skipped_count = _select_pending_objects(export_rows, selected_paths)
    category_ids, counter = _find_category_ids(export_rows), PredictionCounter(skipped_count=skipped_count)
    rows = iter(pending_rows) if exports else _list_new_objects(source, settings)
    first_row = next(rows, None)
    if first_row is None:
        raise InputError(f"{source} has no object that is not already validated or discarded")
    # Omit the parent identifiers that are empty: importing an empty column would move each object out of its sample.
    identifier_indices = [index for index, value in enumerate(first_row.identifiers) if value or not index]
    header = [*(ecotaxa.IDENTIFIER_COLUMNS[index] for index in identifier_indices), *_COLUMNS]
    header += [_CATEGORY_ID_COLUMN] if category_ids else []
    with open_output(output_path, [source, *exports]) as file:
        file.write("\N{BYTE ORDER MARK}")  # Without it, EcoTaxa reads the file as Latin-1.
        writer, directory = csv.writer(file, delimiter="\t", lineterminator="\n"), output_path.absolute().parent
        writer.writerows([header, ["[f]" if name in ("img_rank", _CATEGORY_ID_COLUMN) else "[t]" for name in header]])
        rows, image_rows = tee(chain([first_row], rows))
        predictions = model.stream((row.path, row.path) for row in image_rows)
        for row, prediction in zip(rows, track_progress(predictions, len(pending_rows) or None), strict=True):
            image = os.path.relpath(row.path or directory, directory).replace(os.sep, "/")
            category = prediction.label or ""
            object_id, *parent_ids = (row.identifiers[index] for index in identifier_indices)
            cells = [object_id or image, *parent_ids, image, str(row.rank), category, "predicted"]
            if max(map(len, cells)) > _MAX_FIELD_LENGTH:
                prediction = prediction._replace(error=f"EcoTaxa takes no field over {_MAX_FIELD_LENGTH} characters")
            elif not (exports or image.lower().endswith(_IMAGE_SUFFIXES)):
                prediction = prediction._replace(error="EcoTaxa imports only PNG, JPEG and GIF files")
            if not counter.add(prediction).error:
                writer.writerow([*cells, category_ids.get(category, "")] if category_ids else cells)
    return counter


def _list_new_objects(source: Path, settings: TableSettings) -> Iterator[ecotaxa.Row]:
    return (ecotaxa.Row(path, "", (name,), 0, False, "") for name, path in list_images(source, settings))


def _read_exports(source: Path, settings: TableSettings) -> tuple[dict[Path, list[ecotaxa.Row]], set[str] | None]:
    """Return the rows of each export that lists images of `source`, and the image paths to predict, or None for all.

    If `source` is an export's `images` directory or a table of its images, the export is in a parent directory, and
    may list further images.
    """
    files = find_ecotaxa_exports(source, settings)
    if files and not source.is_dir():
        return {files[0]: list(ecotaxa.read_rows(files, settings))}, None
    exports = {file: list(ecotaxa.read_rows([file], settings)) for file in files if not is_unedited_output(file)}
    image_paths, selected_paths = {path for _, path in list_images(source, settings)}, None
    if not exports:
        exports, selected_paths = dict(_read_parent_exports(source, image_paths, settings)), image_paths
    if exports and (unlisted := image_paths - {row.path for rows in exports.values() for row in rows}):
        logger.warning("%d images are in no EcoTaxa table and get no row, such as %s", len(unlisted), min(unlisted))
    return exports, selected_paths


def _read_parent_exports(
    source: Path, image_paths: set[str], settings: TableSettings
) -> Iterator[tuple[Path, list[ecotaxa.Row]]]:
    """Yield each export that lists any of `image_paths` and is in or above their common directory, with its rows."""
    image_directories = [os.path.dirname(path) for path in image_paths if path]
    directory = Path(os.path.commonpath(image_directories)) if image_directories else source.absolute()
    for parent in [directory, *directory.parents[:_MAX_PARENT_LEVELS]]:
        for file in sorted(parent.glob("ecotaxa*", case_sensitive=False)):
            if not ecotaxa.is_export_name(file.name) or is_unedited_output(file):
                continue
            try:
                rows = list(ecotaxa.read_rows([file], settings))
            except InputError:
                # Ignoring an invalid export of these images could overwrite their validated labels.
                if _lists_any_image(file, image_paths, settings):
                    raise
                continue
            if any(row.path in image_paths for row in rows):
                yield file, rows


def _lists_any_image(export: Path, image_paths: set[str], settings: TableSettings) -> bool:
    with suppress(InputError):  # An export without images.
        return not image_paths.isdisjoint(ecotaxa.list_image_paths(export, settings))
    return False


def _select_pending_objects(rows: list[ecotaxa.Row], selected_paths: set[str] | None) -> tuple[list[ecotaxa.Row], int]:
    """Return the first row of each selected object that no row has as validated or discarded, and the others' count."""
    for row in rows:
        if not row.has_status:
            raise InputError(
                f"{row.source_location}: there is no column object_annotation_status, so the upload could overwrite "
                "validated objects. Export again with that column, or add it, empty, if no object is validated"
            )
    reviewed_objects = {row.object_key for row in rows if row.is_validated or row.is_discarded}
    rows = [row for row in rows if selected_paths is None or row.path in selected_paths]
    ranks = ecotaxa.find_first_ranks(rows)
    pending = {
        row.object_key: row
        for row in rows
        if row.object_key not in reviewed_objects and row.rank == ranks[row.object_key]
    }
    return list(pending.values()), len(reviewed_objects & ranks.keys())


def _find_category_ids(rows: list[ecotaxa.Row]) -> dict[str, str]:
    """Return the ID of each category that has exactly one in `rows`."""
    ids_by_category = defaultdict(set)
    for row in rows:
        if row.category_id.isdecimal():
            ids_by_category[row.category].add(row.category_id)
    return {category: min(ids) for category, ids in ids_by_category.items() if len(ids) == 1}
