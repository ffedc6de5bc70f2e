"""Reads settings from YAML files and the command line, and merges those sources."""

import io
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, Event, NodeEvent

from .. import limits
from ..errors import InputError
from ..text import expand_path, read_text
from .traits import DEFAULT_ALGORITHM, get_base_algorithm_name

SettingsDict = dict[str, Any]


def parse_yaml(text: str, source_name: str) -> object:
    """Parse `text` with the safe loader, which runs no code from tags.

    Raises:
        InputError: `text` is invalid or exceeds a limit. The message calls it `source_name`.
    """
    reader = YAML(typ="safe", pure=True)
    try:
        _check_yaml_limits(reader.parse(text), source_name)
        return reader.load(text)
    except InputError:
        raise
    except Exception as error:  # Each tag's constructor raises different exception types.
        raise InputError(f"{source_name} is not valid YAML: {error}") from None


def _check_yaml_limits(events: Iterable[Event], source_name: str) -> None:
    """Limit the depth and the number of values. An alias counts as all the values that it expands to."""
    value_count = 0
    open_collections: list[tuple[str, int]] = []  # The anchor of each, and `value_count` at its start.
    anchor_sizes: dict[str, int] = {}
    for event in events:
        if isinstance(event, CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            anchor_sizes[anchor] = value_count - start_count
        elif isinstance(event, CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
            anchor_sizes[event.anchor] = limits.MAX_YAML_VALUES  # An alias to an open collection is recursive.
        if isinstance(event, NodeEvent):
            value_count += anchor_sizes.get(event.anchor, 1) if isinstance(event, AliasEvent) else 1
        if len(open_collections) > limits.MAX_YAML_DEPTH:
            raise InputError(f"{source_name} is nested deeper than the limit of {limits.MAX_YAML_DEPTH} levels")
        if value_count > limits.MAX_YAML_VALUES:
            raise InputError(f"{source_name} expands to more than the limit of {limits.MAX_YAML_VALUES:,} values")


def read_yaml(path: Path) -> SettingsDict:
    """Return the top-level mapping of `path`, without resolving `extends` or `when`."""
    content = parse_yaml(read_text(path, limits.MAX_YAML_BYTES), str(path))
    if not isinstance(content, dict):
        raise InputError(f"{path} must contain a mapping, with lines of the form 'key: value'")
    return {str(key): value for key, value in content.items()}


def dump_yaml(settings: SettingsDict) -> str:
    """Return `settings` as block-style YAML."""
    writer, stream = YAML(typ="safe", pure=True), io.StringIO()
    writer.default_flow_style = False
    writer.dump(settings, stream)
    return stream.getvalue()


def list_presets() -> dict[str, Path]:
    """Return the packaged config files by name, such as `demo` and `paper/cifar10_1500_100`."""
    root = Path(str(resources.files("usb_simis.config")))
    paths = sorted([*root.glob("*.yaml"), *root.glob("paper/*.yaml")])
    return {path.relative_to(root).with_suffix("").as_posix(): path for path in paths}


def locate_config(config: str, base_directory: Path = Path()) -> Path:
    """Return the file `config` relative to `base_directory`, or else the preset `config`, or raise InputError."""
    path = base_directory / expand_path(config)
    if path.is_file():
        return path
    presets = list_presets()
    if config in presets:
        return presets[config]
    names = ", ".join(name for name in presets if "/" not in name)
    raise InputError(f"'{path}' is neither a file nor a preset; the presets are {names} and paper/<name>")


def read_settings_sources(path: Path, descendants: tuple[Path, ...] = ()) -> list[SettingsDict]:
    """Return the settings of each file in the `extends` chain of `path`, with those of `path` last.

    `descendants` are the resolved paths of the files that extend `path`, which the recursion passes to detect a cycle.
    """
    if path.resolve() in descendants:
        raise InputError(f"{path} extends itself")
    if len(descendants) > limits.MAX_EXTENDS_DEPTH:
        raise InputError(f"{descendants[0]} extends more than the limit of {limits.MAX_EXTENDS_DEPTH} files")
    settings = read_yaml(path)
    parent = settings.pop("extends", None)
    if parent is None:
        return [settings]
    return [*read_settings_sources(locate_config(str(parent), path.parent), (*descendants, path.resolve())), settings]


def merge_settings(sources: Iterable[SettingsDict]) -> SettingsDict:
    """Merge `sources`, of which each overrides the earlier ones.

    A source's `when` maps method names to settings. Those override the source's others if the name is the final
    `algorithm`, its base algorithm, or the final `imb_algorithm`.
    """
    sources = [_convert_null_strings(source) for source in sources]
    unconditional = {key: value for source in sources for key, value in source.items()}
    algorithm = str(unconditional.get("algorithm", DEFAULT_ALGORITHM))
    methods = [get_base_algorithm_name(algorithm), algorithm, str(unconditional.get("imb_algorithm"))]
    merged: SettingsDict = {}
    for source in sources:
        sections = source.pop("when", None) or {}
        if not isinstance(sections, dict) or not all(isinstance(section, dict) for section in sections.values()):
            raise InputError(f"when is {sections!r}: expected a mapping from method names to mappings of settings")
        merged |= source
        for method in methods:
            merged |= _convert_null_strings(sections.get(method, {}))
    return merged


def _convert_null_strings(settings: SettingsDict) -> SettingsDict:
    """Replace the strings "None", which USB's config files use for a missing value, and "null" with None."""
    return {key: None if value in ("None", "null") else value for key, value in settings.items()}


def parse_assignments(assignments: Iterable[str]) -> SettingsDict:
    """Parse the KEY=VALUE `assignments`. A list or a mapping is parsed as YAML.

    Other values remain strings until a schema validates them, so that a name such as 007 is preserved.
    """
    settings: SettingsDict = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise InputError(f"expected KEY=VALUE, not '{assignment}'")
        settings[key] = parse_yaml(value, f"the value of {key}") if value.startswith(("[", "{")) else value
    return settings
