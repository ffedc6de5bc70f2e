"""Finds the labels that are not classes: markers of a missing label, and misspellings of another class."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from ..errors import InputError
from .readers.splits import is_unlabeled_name

_SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|N/D|[A-ZÀ-Ý¡¿/0_]{3,14}[!?])|Err:\d{3}")
_AMBIGUOUS_NAMES = re.compile(r"(?i:n/a|nan|<na>|null|\?+|-+|un(classified|sorted|categori[sz]ed))|None|-1(\.0)?")
_ENUMERATOR = re.compile(r"\d+|[+<>]|-$|(?<![^\W\d_])(?i:[a-z]|[ivx]+)(?![^\W\d_])|(?<=[a-z])[A-Z]$")
_MIN_MISSPELLED_LENGTH, _MAX_MISSPELLED_LENGTH = 6, 100
_MAX_MISSPELLING_COUNT, _MIN_COUNT_RATIO = 3, 3


def find_no_label_names(names: Collection[str], no_label_names: list[str] | None) -> set[str]:
    """Return those of `names` that mean that an image has no label.

    `no_label_names` is the setting of that name. If it is None, a name that may also be a class raises InputError.
    """
    if no_label_names is None and not set(names) <= {"-1", "0", "1"}:
        for name in filter(_AMBIGUOUS_NAMES.fullmatch, sorted(names)):
            raise InputError(
                f"'{name}' may be a class, or may mean that an image has no label. "
                f"""Set no_label_names='["{name}"]' if it means no label, or no_label_names='[]' if it is a class"""
            )
    return {
        name
        for name in names
        if name in (no_label_names or ()) or is_unlabeled_name(name) or _SPREADSHEET_ERROR.fullmatch(name)
    }


def _normalize_name(name: str) -> str:
    return " ".join(name.lower().replace("_", " ").split()).lstrip("0")


def find_misspellings(
    image_counts: Counter[str], candidate_names: Collection[str], added_names: Collection[str]
) -> dict[str, str]:
    """Map each of `candidate_names` that is probably a misspelling to the most frequent class that it resembles.

    A name is a probable misspelling if it is one edit away from another class, and either has far lower
    `image_counts` than that class or, unlike it, is one of `added_names`, which only a later table uses.
    """
    names_by_variant = defaultdict(set)
    for name in image_counts:
        for variant in _list_variants(name):
            names_by_variant[variant].add(name)
    misspellings = {}
    for name in candidate_names:
        similar_names = {other for variant in _list_variants(name) for other in names_by_variant[variant]} - {name}
        for other in sorted(similar_names, key=lambda other: (image_counts[other], other)):
            is_rare = image_counts[name] <= min(_MAX_MISSPELLING_COUNT, image_counts[other] / _MIN_COUNT_RATIO)
            is_new = name in added_names and other not in added_names
            if (is_rare or is_new) and not _is_enumeration(name, other):
                misspellings[name] = other
    return misspellings


def _list_variants(name: str) -> set[str]:
    """Return the normalized `name` and its one-character deletions. Names one edit apart have a common variant."""
    text = _normalize_name(name)
    if len(text) <= 2:
        return set()  # `a` and `A`, or `7` and `007`, can be different classes.
    if not _MIN_MISSPELLED_LENGTH <= len(text) <= _MAX_MISSPELLED_LENGTH:
        return {text}
    return {text, *(text[:index] + text[index + 1 :] for index in range(len(text)))}


def _is_enumeration(first: str, second: str) -> bool:
    """Return whether the names differ in a number, a numeral or a single letter, as `stage_II` and `stage_III` do."""
    return _ENUMERATOR.findall(first) != _ENUMERATOR.findall(second)


def describe_similar_names(classes: Collection[str]) -> Iterator[str]:
    """Yield a message for `classes` that differ only in case, spacing or leading zeros, and for `NA` and `none`."""
    spellings = defaultdict(list)
    for name in sorted(classes):
        spellings[_normalize_name(name)].append(f"'{name}'")
    for names in spellings.values():
        if len(names) > 1:
            yield f"{' and '.join(names)} are different classes. If they are one class, use one spelling"
    for name in sorted({"NA", "na", "none"}.intersection(classes)):
        yield f"'{name}' is a class. If it means that an image has no label, set no_label_names={name}"
