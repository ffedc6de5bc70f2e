"""Carries a run's data, settings and label tables into the next labeling round, for `--from-run`."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..data.readers.clusters import CLUSTER_NAMES_CSV, read_cluster_names
from ..data.readers.detection import read_file, resolve_existing_path
from ..data.readers.predictions import is_predictions_table
from ..data.readers.table_reader import TableReader
from ..errors import InputError
from ..runs.directory import CONFIG, GALLERY, LABEL_NEXT, PREDICTIONS, REQUEST, RunDirectory
from ..runs.ownership import is_unedited_output
from ..settings.schema import DataSettings, TableSettings
from ..settings.validation import validate_settings
from ..settings.yaml_files import SettingsDict, merge_settings
from ..text import expand_path
from .merging import select_method
from .migration import read_config_sources

_DIRECTORY_KEYS = ("save_dir", "save_name", "resume", "overwrite", "load_path")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")


class Request(NamedTuple):
    """What a user asked of a run, before any preset or default was applied. request.json stores these fields."""

    layers: list[SettingsDict]  # The config and the files that it extends.
    keys: SettingsDict  # From the command line.
    method: str | None


def load_previous_request(run: Path) -> Request:
    """Return the request of the run in the directory `run`, with every label table that it read or now contains."""
    directory = RunDirectory(run.resolve())
    if not (directory.contains_run() and (directory / CONFIG).is_file()):
        raise InputError(f"--from-run: {run} is not a run directory")
    saved = merge_settings(read_config_sources(directory / CONFIG))
    if (directory / REQUEST).exists():
        record = directory.read_json(REQUEST)
        request, original_directory = Request(record["layers"], record["keys"], record["method"]), record["directory"]
    else:  # train.py, Trainer or format 1 wrote the run, so its user's keys are not known apart from the rest.
        source = {
            key: value
            for key, value in saved.items()
            if key not in ("frozen_weight", "decoder_version", "feature_version")
        }
        request, original_directory = Request([source], {}, None), os.path.join(saved["save_dir"], saved["save_name"])  # noqa: PTH118

    def relocate_path(path: str) -> str:
        """In a project that was copied or moved, prefer the file at the same position relative to the run."""
        if not (Path(path).is_absolute() and Path(original_directory).is_absolute()):
            return path
        moved = os.path.normpath(directory.path / os.path.relpath(path, original_directory))
        return moved if Path(moved).exists() else path

    paths = {key: relocate_path(saved[key]) for key in ("data_dir", "pretrain_path", "frozen_path") if saved.get(key)}
    tables = [
        *map(relocate_path, saved["extra_labels"]),
        *map(str, list_filled_tables(directory, saved.get("encoding"))),
    ]
    keys = request.keys | paths | {"dataset": saved["dataset"], "extra_labels": tables}
    return Request(list(map(_drop_directory_keys, request.layers)), _drop_directory_keys(keys), request.method)


def extend_request(previous: Request, request: Request) -> Request:
    """Put `request` on top of `previous`. A new config replaces the previous one, except for how to read the data."""
    data_values = {
        key: value for key, value in merge_settings(previous.layers).items() if key in DataSettings.model_fields
    }
    sources = [data_values, *request.layers] if request.layers else previous.layers
    overrides, method = dict(previous.keys), request.method
    if method is not None:
        overrides = {key: value for key, value in overrides.items() if key not in select_method(method, {})}
    elif previous.method and request.keys.keys().isdisjoint(select_method(previous.method, {})):
        method = previous.method
    tables = join_label_tables(previous.keys.get("extra_labels"), request.keys.get("extra_labels"))
    return Request(sources, overrides | request.keys | {"extra_labels": tables}, method)


def join_label_tables(*values: object) -> list[str]:
    """Concatenate several `values` of `extra_labels`. A table that is named twice keeps its last position."""
    lists = (validate_settings(TableSettings, {"extra_labels": value}).extra_labels for value in values)
    tables = [str(resolve_existing_path(table)) for tables in lists for table in tables]
    return list(dict.fromkeys(reversed(tables)))[::-1]


def _drop_directory_keys(source: SettingsDict) -> SettingsDict:
    return {key: value for key, value in source.items() if key not in _DIRECTORY_KEYS}


def list_filled_tables(directory: RunDirectory, encoding: str | None) -> list[Path]:
    """Return the tables that the run in `directory` wrote and a user has filled in, in `encoding`, oldest first."""
    patterns = f"{GALLERY}*/{Path(CLUSTER_NAMES_CSV).stem}*", f"{Path(LABEL_NEXT).stem}*", f"{Path(PREDICTIONS).stem}*"
    paths = [path for pattern in patterns for path in directory.path.glob(pattern) if path.suffix in _TABLE_SUFFIXES]
    filled = [
        path for path in paths if not is_unedited_output(path) and _has_labels(path, TableSettings(encoding=encoding))
    ]
    return sorted(filled, key=lambda path: path.stat().st_mtime)


def _has_labels(path: Path, settings: TableSettings) -> bool:
    if path.name.startswith(Path(CLUSTER_NAMES_CSV).stem):
        return bool(read_cluster_names(path, settings))
    if is_predictions_table(TableReader(path, None, settings)):
        with suppress(InputError):  # Format 1 does not record which predictions were changed.
            return bool(read_file(path, settings).user_entered_names)
        return False
    return any(annotation.votes for annotation in read_file(path, settings).entries)


def list_earlier_tables(table: Path, data_directory: str) -> list[str]:
    """If a run on `data_directory` wrote `table` for its user to fill in, return the tables that this run read."""
    is_in_gallery = table.name.startswith(Path(CLUSTER_NAMES_CSV).stem)
    directory = RunDirectory(resolve_existing_path(table).parents[is_in_gallery])
    if not (
        (is_in_gallery or table.name.startswith(Path(LABEL_NEXT).stem))
        and (directory / CONFIG).is_file()
        and directory.contains_run()
    ):
        return []
    saved = merge_settings(read_config_sources(directory / CONFIG))
    is_same_data = expand_path(saved["data_dir"]).resolve() == expand_path(data_directory).resolve()
    return [path for path in saved["extra_labels"] if is_same_data and Path(path).is_file()]
