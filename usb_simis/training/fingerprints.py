"""Digests of a run's data, and descriptions of how its data and settings differ from the saved ones."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping

from ..runs.directory import SPLIT, RunDirectory
from .data.builder import RunData
from .data.labeled_set import compute_item_digests, get_labels

# Checkpoints and split.json store the fingerprints under these keys, which messages also show. Never change one.
_CLASSES_KEY, _LABELS_KEY, _VALIDATION_LABELS_KEY = "classes", "labels", "validation labels"
_IMAGE_KEYS = {"labeled": "labeled images", "unlabeled": "unlabeled images", "val": "validation images"}
_BACKBONE_KEY, TEST_SET_KEY = "frozen backbone's weights", "test images or their labels"


def compute_fingerprints(data: RunData) -> dict[str, str]:
    """Return a digest of each component of `data`."""
    return {key: hashlib.sha256(repr(list(values)).encode()).hexdigest()[:32] for key, values in _list_components(data)}


def _list_components(data: RunData) -> Iterator[tuple[str, Iterable[object]]]:
    split, datasets = data.split, data.datasets
    yield _CLASSES_KEY, data.classes
    yield _LABELS_KEY, get_labels(datasets["train_lb"]).tolist()
    if split is None:
        yield _IMAGE_KEYS["labeled"], compute_item_digests(datasets["train_lb"])
        yield _IMAGE_KEYS["unlabeled"], compute_item_digests(datasets["train_ulb"])
        return
    for split_name, key in _IMAGE_KEYS.items():
        yield key, (split.digests[index] for index in getattr(split, split_name))
    yield _VALIDATION_LABELS_KEY, split.labels[split.val].tolist()
    yield TEST_SET_KEY, ((split.digests[index], int(split.labels[index])) for index in split.test)
    if data.frozen:
        yield _BACKBONE_KEY, [data.frozen.backbone.weights_digest]


def describe_changed_settings(
    saved: Mapping[str, object], current: Mapping[str, object], ignored: Collection[str]
) -> str:
    """Describe the keys, other than the `ignored` ones, whose `saved` and `current` values differ."""
    changed = [
        key for key in sorted(saved.keys() & current.keys()) if key not in ignored and saved[key] != current[key]
    ]
    return "; ".join(f"{key} was {saved[key]} and is now {current[key]}" for key in changed)


def describe_changed_data(
    saved: Mapping[str, str], current: Mapping[str, str], data: RunData, directory: RunDirectory
) -> str:
    """Describe how the `current` fingerprints of `data` differ from the `saved` ones of the run in `directory`."""
    changed = [key for key in current if saved.get(key) != current[key]]
    if not changed:
        return ""
    text = f"the {' and the '.join(changed)} have changed"
    saved_items = directory.read_json(SPLIT) if (directory / SPLIT).exists() else {}
    for split_name, key in _IMAGE_KEYS.items():
        before, after = set(saved_items.get(split_name, ())), set(data.items_by_split.get(split_name, ()))
        if before & after and before != after:
            missing = before - after
            example = min(map(str, missing or after - before))
            return f"{text}: {example} is {'no longer' if missing else 'now'} one of the {key}"
    return text
