"""Validates settings against schemas, with error messages that name the key."""

from collections.abc import Collection, Iterable, Mapping

from pydantic import ValidationError

from ..errors import InputError, build_unknown_name_error
from .schema import SettingsGroup
from .yaml_files import merge_settings

# Other tools' names for our keys, which fuzzy matching would not find.
_SYNONYMS = {
    "learning_rate": "lr",
    "steps": "num_train_iter",
    "max_steps": "num_train_iter",
    "model": "net",
    "method": "imb_algorithm",
    "data": "data_dir",
    "optimizer": "optim",
    "scheduler": "lr_schedule",
    "mirror": "symmetry",
    "labels": "extra_labels",
    "wd": "weight_decay",
}


def validate_settings[Schema: SettingsGroup](schema: type[Schema], values: Mapping[str, object]) -> Schema:
    """Return `values` as a `schema`, ignoring keys that it lacks. Raise InputError if any value is invalid."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        # A union fails once for each of its members, so group the reasons by key.
        reasons: dict[str, list[str]] = {}
        for failure in error.errors():
            key = str(failure["loc"][0]) if failure["loc"] else ""
            reason = failure["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            reasons.setdefault(f"{key} is {values.get(key)!r}: " if key else "", []).append(reason)
        raise InputError("; ".join(key + ", or ".join(texts) for key, texts in reasons.items())) from None


def reject_unknown_keys(keys: Iterable[str], known_keys: Collection[str]) -> None:
    """Raise InputError, with a suggestion, for the first of `keys` that is not in `known_keys`."""
    for key in keys:
        if key in known_keys:
            continue
        if key in _SYNONYMS:
            raise InputError(f"unknown key '{key}'; did you mean '{_SYNONYMS[key]}'?")
        raise build_unknown_name_error("key", key, known_keys)


def validate_settings_strictly[Schema: SettingsGroup](schema: type[Schema], values: Mapping[str, object]) -> Schema:
    """Like `validate_settings`, but also raise InputError for a key of `values` that `schema` lacks."""
    reject_unknown_keys(values, schema.model_fields)
    return validate_settings(schema, merge_settings([dict(values)]))
