"""Lists and decodes the input images of a prediction, as a stream."""

import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice, tee
from pathlib import Path
from typing import NamedTuple, Protocol, TypeIs

from ..data.decoding import DecodedBatch, ResizeSpec, decode_batches
from ..data.pixels import compute_white_level
from ..data.readers import dcic, ecotaxa
from ..data.readers.detection import check_is_table, resolve_existing_path
from ..data.readers.file_listing import is_image, walk_files
from ..data.readers.table_reader import IMAGE_COLUMN, TableReader, normalize_column_name
from ..data.source import ImageLike
from ..errors import InputError
from ..runs.csv_io import format_relative_path
from ..settings.schema import TableSettings

logger = logging.getLogger(__name__)

_WHITE_LEVEL_SAMPLE_SIZE = 512


class ImageFile(NamedTuple):
    """The image at `path`, which outputs refer to as `name`."""

    name: str
    path: str


class DataFrame(Protocol):
    """The part of a pandas or polars data frame that prediction uses."""

    @property
    def columns(self) -> Iterable[str]:
        """The column names."""

    def __getitem__(self, name: str, /) -> Iterable[ImageLike]: ...


def is_data_frame(value: object) -> TypeIs[DataFrame]:
    """Return whether `value` has the `columns` of a data frame."""
    return hasattr(value, "columns")


def list_images(source: Path, settings: TableSettings) -> Iterator[ImageFile]:
    """Yield each image of `source` once. It is a directory, an image, or a table that is read with `settings`.

    An image's name is its path relative to the directory, or its name in the table. Raises `InputError` if there are
    no images.
    """
    path = resolve_existing_path(source)
    if path.is_dir():
        images = _list_directory_images(path)
    elif is_image(path.name):
        images = iter([ImageFile(path.name, str(path))])
    else:
        images = _remove_duplicates(_list_table_images(path, settings))
    first_image = next(images, None)
    if first_image is None:
        raise InputError(f"{source} has no images")
    yield first_image
    yield from images


def find_ecotaxa_exports(source: Path, settings: TableSettings) -> list[Path]:
    """Return the EcoTaxa exports under the directory `source`, or `source` if it is one when read with `settings`."""
    path = resolve_existing_path(source)
    if path.is_dir():
        files = walk_files(str(path), lambda _: None)
        return [path.joinpath(*components) for components in files if ecotaxa.is_export_name(components[-1])]
    if is_image(path.name) or path.suffix.lower() == ".json":
        return []
    check_is_table(path)
    if ecotaxa.is_export_name(path.name) or ecotaxa.is_export(TableReader(path, settings.image_column, settings)):
        return [path]
    return []


def select_image_column(data_frame: DataFrame, image_column: str | None) -> list[ImageLike]:
    """Return the column `image_column` of `data_frame` or, if that is None, its only column with an image name.

    Raises `InputError` unless exactly one column matches.
    """
    names = list(data_frame.columns)
    matches = [
        name
        for name in names
        if (name == image_column if image_column else IMAGE_COLUMN.fullmatch(normalize_column_name(str(name))))
    ]
    if len(matches) != 1:
        raise InputError(f"set image_column to the data frame's column of images, one of {names}")
    return list(data_frame[matches[0]])


def decode_inputs(images: Iterable[ImageLike], resize_spec: ResizeSpec, device_type: str) -> Iterator[DecodedBatch]:
    """Decode `images` in batches for a net on `device_type`.

    If `resize_spec` lacks a white level, the first images that need one set it for all.
    """
    images, pending = tee(images)
    for batch in decode_batches(images, resize_spec, device_type=device_type):
        if resize_spec.white_level is None and any(info.peak for info in batch.infos):
            sample = list(islice(pending, _WHITE_LEVEL_SAMPLE_SIZE))
            peak = max(info.peak for decoded in decode_batches(sample, resize_spec) for info in decoded.infos)
            resize_spec = resize_spec._replace(white_level=compute_white_level(peak))
            yield from decode_batches(chain(sample, pending), resize_spec, device_type=device_type)
            return
        deque(islice(pending, len(batch.infos)), maxlen=0)  # Advance `pending` past this batch.
        yield batch


def _list_directory_images(root: Path) -> Iterator[ImageFile]:
    ignored_count, first_ignored = 0, ""
    for components in walk_files(str(root), lambda issue: logger.warning("Skipped %s: %s", issue.path, issue.problem)):
        if is_image(components[-1]):
            yield ImageFile("/".join(components), os.path.join(root, *components))
        else:
            ignored_count, first_ignored = ignored_count + 1, first_ignored or "/".join(components)
    if ignored_count:
        logger.warning("Ignored %d files that are not a known image type, such as %s", ignored_count, first_ignored)


def _list_table_images(file: Path, settings: TableSettings) -> Iterator[ImageFile]:
    if file.suffix.lower() == ".json":
        paths = (entry.path for entry in dcic.read_annotations(file).entries)
    elif find_ecotaxa_exports(file, settings):
        paths = (row.path for row in ecotaxa.read_rows([file], settings))
    else:
        table = TableReader(file, settings.image_column, settings)
        return (
            ImageFile(cells[table.image_column_index].replace("\\", "/") or location, table.resolve_row_path(cells))
            for location, cells in table.iter_rows()
        )
    return (ImageFile(format_relative_path(path, str(file.parent)), path) for path in paths)


def _remove_duplicates(images: Iterable[ImageFile]) -> Iterator[ImageFile]:
    """Yield the first of `images` with each name, since a table of votes has several rows for one image."""
    seen_names = set()
    for image in images:
        if image.name not in seen_names:
            seen_names.add(image.name)
            yield image
