"""Merges the sources of a run's settings, before any of them is validated."""

from collections.abc import Sequence

from ..errors import InputError, build_unknown_name_error
from ..nets.factory import is_plugin_net
from ..registry import DATASETS
from ..settings.schema import PLUGIN_KEYS, Settings
from ..settings.validation import validate_settings
from ..settings.yaml_files import SettingsDict, list_presets, merge_settings, read_yaml
from .auto_values import AUTO
from .class_traits import REGISTRIES
from .method import Method

UNLIMITED_STEPS = 2**62
# A config that sets all of these is a complete recipe, as each of USB's files and of the paper's configs is.
_RECIPE_KEYS = {"net", "optim", "lr", "batch_size", "num_train_iter"}
_LOGGING_KEYS = ("num_log_iter", "num_eval_iter", "eval_batch_size")


def is_managed(values: SettingsDict) -> bool:
    """Return whether `values` name anything that USB alone lacks. Any other run is left to USB."""
    names = [(registry, values.get(key)) for key, registry in REGISTRIES.items()]
    classes = [registry[name] for registry, name in names if isinstance(name, str) and name in registry]
    return (
        any(isinstance(algorithm, type) and issubclass(algorithm, Method) for algorithm in classes)
        or str(values.get("dataset")) in (*DATASETS, "food101")
        or is_plugin_net(str(values.get("net")))
        or not {"extends", "when", *PLUGIN_KEYS}.isdisjoint(values)
    )


def is_enabled(values: SettingsDict, key: str) -> bool:
    """Return the Boolean setting `key`, which is still text in `values` if it came from a command line."""
    value = merge_settings([{key: values.get(key)}])[key]
    return value is not None and getattr(validate_settings(Settings, {key: value}), key)


def add_implied_overrides(cli_overrides: SettingsDict) -> SettingsDict:
    """Extend `cli_overrides`: a new directory clears `load_path`, and `overwrite` and `resume` clear each other."""
    implied: SettingsDict = {}
    if cli_overrides.keys() & {"save_dir", "save_name"}:
        implied["load_path"] = None
    for key, opposite_key in (("overwrite", "resume"), ("resume", "overwrite")):
        if is_enabled(cli_overrides, key):
            implied[opposite_key] = False
    return implied | cli_overrides


def combine_settings(sources: Sequence[SettingsDict]) -> SettingsDict:
    """Merge `sources`, of which later ones override earlier ones, over the defaults for a registered dataset."""
    values = merge_settings(sources)
    if str(values.get("dataset")) in DATASETS:
        sources = [_get_registered_dataset_defaults(sources, values), *sources]
        values = merge_settings(sources)
    # Lowering `num_train_iter` alone also lowers `epoch`, if that would exceed it.
    last_source = {key: index for index, source in enumerate(sources) for key in source}
    is_length_overridden = last_source.get("num_train_iter", -1) > last_source.get("epoch", len(sources))
    if is_length_overridden and values["num_train_iter"] != AUTO:
        steps = validate_settings(Settings, {"num_train_iter": values["num_train_iter"]}).num_train_iter
        epochs = validate_settings(Settings, {"epoch": values["epoch"], "num_train_iter": UNLIMITED_STEPS}).epoch
        values["epoch"] = min(epochs, steps)
    return values


def _get_registered_dataset_defaults(sources: Sequence[SettingsDict], merged: SettingsDict) -> SettingsDict:
    """Return the scratch preset or, if `sources` define a recipe, only its logging keys and USB's mirror flips."""
    defaults = read_yaml(list_presets()["scratch"]) | {"imb_algorithm": None}
    extends_scratch = any(source | {"imb_algorithm": None} == defaults for source in sources)
    if merged.keys() >= _RECIPE_KEYS and not extends_scratch:
        return {key: defaults[key] for key in _LOGGING_KEYS} | {"symmetry": "mirror"}
    return defaults


def select_method(method: str, cli_overrides: SettingsDict) -> SettingsDict:
    """Return the settings that `--method` sets for `method`. Raise InputError if `cli_overrides` contradict them."""
    if method == "none":  # The base algorithm alone, whichever that is.
        return {"imb_algorithm": None}
    key = next((key for key, registry in REGISTRIES.items() if method in registry), None)
    if key is None:
        names = [name for registry in REGISTRIES.values() for name in registry.keys()]  # noqa: SIM118
        raise build_unknown_name_error("method", method, names)
    if cli_overrides.get(key, method) != method:
        raise InputError(f"--method {method} and {key}={cli_overrides[key]} name different methods")
    return {"imb_algorithm": None, key: method}
