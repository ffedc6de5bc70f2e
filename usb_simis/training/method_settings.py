"""The settings that algorithms declare, as a `MethodSettings` class or through USB's `get_argument`."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, create_model
from semilearn.algorithms.utils import SSL_Argument, str2bool
from semilearn.core import AlgorithmBase

from ..settings.schema import MethodSettings, Settings
from ..settings.validation import validate_settings
from ..settings.yaml_files import SettingsDict
from .class_traits import REGISTRIES
from .method import build_settings_class

# USB's own files and notebooks set these, and no method of the installed USB may declare them.
_UNDECLARED_KEYS = {"c", "clip", "dist_align_target", "ulb_samples_per_class", "use_epass", "use_refix"}


class _EpassSettings(MethodSettings):
    use_epass: bool


def list_known_keys() -> set[str]:
    """Return every valid key. Any method's keys are valid under every method, so one file can serve a comparison."""
    classes = [registry[name] for registry in REGISTRIES.values() for name in registry.keys()]  # noqa: SIM118
    declared_keys = {_get_key(argument) for algorithm in classes for argument in algorithm.get_argument()}
    for algorithm in classes:
        declared_keys |= {key for base in algorithm.__mro__ for key in _list_own_keys(base)}
    return {*Settings.model_fields, *declared_keys, *_UNDECLARED_KEYS}


def _list_own_keys(algorithm_class: type) -> Iterable[str]:
    return list(vars(algorithm_class).get("settings_class", MethodSettings).model_fields)


def validate_method_settings(classes: Iterable[type[AlgorithmBase]], values: SettingsDict) -> list[MethodSettings]:
    """Validate `values` against each schema that the algorithm `classes` declare."""
    schemas: list[type[MethodSettings]] = []
    for algorithm in classes:
        schema = build_settings_class(algorithm)
        arguments = [argument for argument in algorithm.get_argument() if _get_key(argument) not in schema.model_fields]
        fields: dict[str, Any] = {_get_key(argument): _build_field(argument) for argument in arguments}
        schemas += [schema, create_model("Arguments", __base__=MethodSettings, **fields)]
    return [validate_settings(schema, values) for schema in schemas + [_EpassSettings] * ("use_epass" in values)]


def _get_key(argument: SSL_Argument) -> str:
    return argument.name.lstrip("-").replace("-", "_")


def _build_field(argument: SSL_Argument) -> tuple[object, object]:
    annotation = argument.type
    if _get_key(argument).endswith("p_cutoff"):
        annotation = Annotated[float, Field(ge=0, le=1)]
    elif annotation in (str2bool, bool):
        annotation = bool
    elif annotation not in (int, float, str):
        annotation = Annotated[object, BeforeValidator(partial(_parse_if_text, annotation))]
    return annotation if argument.default is not None else annotation | None, argument.default


def _parse_if_text(parse: Callable[[str], object], value: object) -> object:
    return parse(value) if isinstance(value, str) else value
