"""Reads the settings that an earlier run saved, in any format."""

from collections.abc import Collection
from pathlib import Path

from ..nets.factory import migrate_format_1_net_name
from ..runs.directory import CHECKPOINT, CONFIG, SPLIT, RunDirectory
from ..settings.schema import FOLDER_DATASET, Settings
from ..settings.traits import get_builtin_traits
from ..settings.yaml_files import SettingsDict, read_settings_sources, read_yaml
from .checkpoints import list_candidates

_DEVICE_DEPENDENT_KEYS = ("num_train_iter", "img_size", "frozen_size")  # The other `auto` values follow from these.


def migrate_format_1_settings(settings: SettingsDict) -> SettingsDict:
    """Return the saved `settings` of a format 1 run as those that mean the same now."""
    migrated = settings | {
        key: migrate_format_1_net_name(settings[key]) for key in ("net", "frozen_net") if settings.get(key)
    }
    # Format 1 also saved the class count that it found in the data, which a new class would contradict.
    is_derived = (
        settings.get("dataset") == FOLDER_DATASET and get_builtin_traits(str(settings.get("algorithm"))).requires_labels
    )
    return migrated | {"num_classes": None} if is_derived else migrated


def has_format_1(directory: RunDirectory) -> bool:
    """Return whether the run in `directory` has format 1."""
    return directory.read_format(SPLIT) == 1


def read_config_sources(path: Path) -> list[SettingsDict]:
    """Return the settings of the YAML file `path` and of those that it extends.

    They are migrated if `path` is the config.yaml of a format 1 run.
    """
    sources = read_settings_sources(path)
    is_outdated = path.name == CONFIG and has_format_1(RunDirectory(path.parent))
    return list(map(migrate_format_1_settings, sources)) if is_outdated else sources


def read_resumed_values(directory: RunDirectory, settings: Settings, auto_keys: Collection[str]) -> SettingsDict:
    """Return the values with which the run in `directory` started, and which replace those of `settings` to resume it.

    They are its versions, and those of `auto_keys` that another release or another device may decide differently.
    """
    if not ((directory / CONFIG).is_file() and list_candidates(directory / CHECKPOINT)):
        return {}
    saved, is_format_1 = read_yaml(directory / CONFIG), has_format_1(directory)
    values = {key: saved[key] for key in auto_keys if key in saved and key in _DEVICE_DEPENDENT_KEYS}
    values["decoder_version"] = saved.get("decoder_version", 1 if is_format_1 else 2)
    values["feature_version"] = saved.get("feature_version", 1)
    if is_format_1:  # It never detached the weak view of a plugin's method.
        values["detach_weak"] = settings.detach_weak and saved.get("detach_weak", True)
    return values
