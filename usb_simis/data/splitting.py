"""Decodes a source and divides it into index sets. The split is a pure function of the data and the settings."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from ..functional.class_counts import compute_long_tail_counts
from ..functional.ground_truth import GroundTruth
from ..settings.schema import Settings
from .decoding import ImageInfo, ResizeSpec, compute_pixel_digest
from .image_cache import decode_images
from .pixels import compute_white_level
from .source import DataIssue, ImageLike, Part, Provenance, Source, describe_issues
from .store import Store

type Indices = NDArray[np.int64]

UNKNOWN_LABEL = -1
CHECK_SIZE = 8  # The image size for callers that need only the errors and the digests.


@dataclass(frozen=True)
class Split:
    """A decoded dataset: one store of N images, and four sets of indices into it.

    `classes`, `problems`, `notes`, `root` and `renamed` are as in `Source`.

    Attributes:
        store: All images, including the skipped ones.
        labels: (N,) class indices, including hidden ones, or `UNKNOWN_LABEL`.
        names: The path of each image, or `<split name>/<index>` for one in memory.
        labeled, unlabeled, val, test: The store indices of each set. `unlabeled` may include `labeled`.
        images: Each image as the source provided it.
        digests: The file digest of each image.
        votes: (N, K) vote counts, which are 0 for an image with no votes.
        fine_labels: (N,) class indices before classes were merged.
        content_digests: Digests that are equal for images with the same pixels, whatever their file formats.
        groups: The cross-validation group of each image, or an empty string.
        provenance: The `Provenance` of each label.
        white_level: The white level with which the images were decoded.
    """

    classes: list[str]
    store: Store
    labels: Indices
    names: list[str]
    labeled: Indices
    unlabeled: Indices
    val: Indices
    test: Indices
    problems: list[DataIssue]
    images: Sequence[ImageLike] = ()
    digests: Sequence[str] = ()
    notes: Sequence[str] = ()
    root: str = ""
    votes: NDArray[np.float32] | None = None
    fine_labels: Indices | None = None
    renamed: dict[str, str] = field(default_factory=dict)
    content_digests: Sequence[str] = ()
    groups: Sequence[str] = ()
    provenance: Sequence[str] = ()
    white_level: float | None = None

    def get_ground_truth(self, indices: Indices) -> GroundTruth:
        """Return the labels, votes and fine labels of the images at the store `indices`."""
        votes = None if self.votes is None else self.votes[indices]
        return GroundTruth(self.labels[indices], votes, None if self.fine_labels is None else self.fine_labels[indices])

    @property
    def labeled_counts(self) -> list[int]:
        """The number of labeled images in each class."""
        return np.bincount(self.labels[self.labeled], minlength=len(self.classes)).tolist()

    @property
    def unlabeled_only(self) -> Indices:
        """The indices of `unlabeled` that are not in `labeled`."""
        return np.setdiff1d(self.unlabeled, self.labeled)

    @property
    def indices_by_split(self) -> dict[str, Indices]:
        """The indices of all used images, as four disjoint sets by name."""
        return {"labeled": self.labeled, "unlabeled": self.unlabeled_only, "val": self.val, "test": self.test}


def decode_source(source: Source, resize_spec: ResizeSpec, size: int | None = None) -> Split:
    """Decode `source` to `resize_spec`, and resize the images to `size` pixels if that is provided.

    The index sets are the source's parts, without unreadable images and without held-out duplicates of images in an
    earlier part. Raises InputError if a field of a part does not match its images.
    """
    parts = source.parts
    images: list[ImageLike] = [image for part in parts.values() for image in part.images]
    labels = np.concatenate([_validate_labels(name, part, len(source.classes)) for name, part in parts.items()])
    names = [
        os.fspath(image) if isinstance(image, str | os.PathLike) else f"{split_name}/{index}"
        for split_name, part in parts.items()
        for index, image in enumerate(part.images)
    ]
    part_ends = np.cumsum([len(part.images) for part in parts.values()])
    train, unlabeled, val, test = np.split(np.arange(len(images)), part_ends[:-1])

    decoded = decode_images(images, resize_spec, size)
    # Held-out images do not affect the white level.
    peak = max((info.peak for info in decoded.infos[: len(train) + len(unlabeled)]), default=0)
    if peak and resize_spec.white_level is None:
        resize_spec = resize_spec._replace(white_level=compute_white_level(peak))
        decoded = decode_images(images, resize_spec, size)
    skip_reasons, content_digests = decoded.errors, _list_content_digests(images, decoded.infos)

    originals: dict[str, tuple[str, int]] = {}  # Content digest -> name of the set, and store index.
    for set_name, earlier, held_out in (("training", [*unlabeled, *train], val), ("validation", val, test)):
        originals |= {content_digests[index]: (set_name, int(index)) for index in earlier if index not in skip_reasons}
        for index in held_out.tolist():
            if original := originals.get(content_digests[index]):
                skip_reasons[index] = f"not scored: identical to the {original[0]} image {names[original[1]]}"
    train, unlabeled, val, test = (
        indices[~np.isin(indices, list(skip_reasons))] for indices in (train, unlabeled, val, test)
    )
    issues = [*source.problems, *(DataIssue(names[index], skip_reasons[index]) for index in sorted(skip_reasons))]
    issues += [
        DataIssue(name, describe_frames(info), skipped=False)
        for name, info in zip(names, decoded.infos, strict=True)
        if info.frame_count > 1
    ]
    fine_names = _concatenate_names(source, "kinds")
    return Split(
        *([str(name) for name in source.classes], decoded.store, labels, names, train, unlabeled, val, test, issues),
        images=images,
        digests=[info.digest for info in decoded.infos],
        notes=source.notes,
        root=source.root,
        votes=_concatenate_votes(source),
        fine_labels=np.unique(fine_names, return_inverse=True)[1] if any(fine_names) else None,
        renamed=source.renamed,
        content_digests=content_digests,
        groups=_concatenate_names(source, "groups"),
        provenance=_concatenate_names(source, "provenance", Provenance.DATASET),
        white_level=resize_spec.white_level,
    )


def describe_frames(info: ImageInfo) -> str:
    """Return the warning for an image whose `info` has more than one frame."""
    return f"only the first of its {info.frame_count} pages or frames is used. Save each one as a file to use them all"


def _list_content_digests(images: Sequence[ImageLike], infos: Sequence[ImageInfo]) -> list[str]:
    """Return each image's content digest. A large JPEG is decoded in full only if it may have a lossless copy."""
    digests = [info.content_digest for info in infos]
    lossless_dimensions = {info.dimensions for info in infos if not info.is_large_jpeg}
    for index, (image, info) in enumerate(zip(images, infos, strict=True)):
        if info.is_large_jpeg and info.dimensions in lossless_dimensions and isinstance(image, str | os.PathLike):
            with suppress(OSError, ValueError):
                digests[index] = compute_pixel_digest(image)
    return digests


def _concatenate_votes(source: Source) -> NDArray[np.float32] | None:
    """Return the (N, K) votes of all parts of `source`, or None if no part has votes."""
    if all(part.votes is None for part in source.parts.values()):
        return None
    votes = []
    for split_name, part in source.parts.items():
        shape = len(part.images), len(source.classes)
        votes.append(np.zeros(shape) if part.votes is None or not len(part.images) else np.asarray(part.votes))
        if votes[-1].shape != shape or not (votes[-1] >= 0).all():
            raise InputError(f"the dataset's {split_name} part needs a row of {shape[1]} vote counts for each image")
    return np.concatenate(votes, dtype=np.float32)


def _concatenate_names(source: Source, field_name: str, default: str = "") -> list[str]:
    """Concatenate the field `field_name` of each part of `source`, with `default` where a part has none."""
    names: list[str] = []
    for split_name, part in source.parts.items():
        values, size = getattr(part, field_name), len(part.images)
        if values is not None and len(values) != size:
            raise InputError(f"the dataset's {split_name} part has {len(values)} {field_name} for {size} images")
        names += [default] * size if values is None else map(str, values)
    return names


def _validate_labels(split_name: str, part: Part, num_classes: int) -> Indices:
    """Return the labels of `part` as an array. Only the unlabeled part may have unknown labels."""
    if part.labels is None and (split_name == "unlabeled" or not len(part.images)):
        return np.full(len(part.images), UNKNOWN_LABEL)
    labels, min_label = np.asarray(part.labels), UNKNOWN_LABEL if split_name == "unlabeled" else 0
    if labels.shape != (len(part.images),) or not np.isin(labels, range(min_label, num_classes)).all():
        raise InputError(f"the dataset's {split_name} part needs one label from 0 to {num_classes - 1} for each image")
    return labels.astype(np.int64)


def compute_requested_counts(settings: Settings, num_classes: int) -> tuple[list[int] | None, list[int] | None]:
    """Return the labeled and the unlabeled image counts that `settings` request for each of `num_classes` classes.

    None means that the size of that set is not limited. Raises InputError for a size that does not fit its ratio.
    """

    def compute_counts(size_key: str, ratio_key: str) -> list[int] | None:
        size, ratio = getattr(settings, size_key), getattr(settings, ratio_key)
        if size is None and ratio != 1:
            raise InputError(f"{ratio_key} needs {size_key}, the size of the largest class")
        if size is not None and ratio == 1 and size % num_classes:
            raise InputError(
                f"with {ratio_key}=1, {size_key}={size} is a total, and must be divisible by the {num_classes} classes"
            )
        return None if size is None else compute_long_tail_counts(size, num_classes, ratio)

    labeled_counts = compute_counts("num_labels", "lb_imb_ratio")
    if labeled_counts and not min(labeled_counts):
        raise InputError(
            f"num_labels={settings.num_labels} with lb_imb_ratio={settings.lb_imb_ratio:g} leaves a class with no label"
        )
    return labeled_counts, compute_counts("ulb_num_labels", "ulb_imb_ratio")


def split_dataset(split: Split, settings: Settings) -> Split:
    """Return `split` with the labels hidden that exceed `num_labels`, `labeled_fraction` or `max_labels` of `settings`.

    Raises InputError if a class has fewer images than requested, or if fewer than 2 classes have labels.
    """
    labeled_counts, unlabeled_counts = compute_requested_counts(settings, len(split.classes))
    rng = np.random.default_rng(settings.seed)
    labeled, unlabeled = [], [split.unlabeled]
    for label, name in enumerate(split.classes):
        indices = rng.permutation(split.labeled[split.labels[split.labeled] == label])
        fraction_count = max(min(1, len(indices)), int(len(indices) * (settings.labeled_fraction or 1) + 1e-9))
        labeled_count = labeled_counts[label] if labeled_counts else fraction_count
        labeled_count = min(labeled_count, settings.max_labels or labeled_count)
        unlabeled_count = unlabeled_counts[label] if unlabeled_counts else max(0, len(indices) - labeled_count)
        if labeled_count + unlabeled_count > len(indices):
            raise InputError(
                f"class '{name}' has {len(indices)} training images, and num_labels and ulb_num_labels "
                f"request {labeled_count} labeled and {unlabeled_count} unlabeled"
            )
        labeled.append(indices[:labeled_count])
        unlabeled.append(indices[labeled_count : labeled_count + unlabeled_count])
    if settings.include_lb_to_ulb:
        unlabeled += labeled
    split = replace(split, labeled=np.sort(np.concatenate(labeled)), unlabeled=np.sort(np.concatenate(unlabeled)))
    if not settings.traits.requires_labels and (split.labels == UNKNOWN_LABEL).all() and len(split.unlabeled):
        return split
    return _validate_labeled_set(_remove_conflicting_labels(split))


def _remove_conflicting_labels(split: Split) -> Split:
    """Move identical images with different labels to the unlabeled set. Hidden labels are not compared."""
    digests, names_by_digest = split.content_digests, defaultdict(set)
    for index in split.labeled:
        names_by_digest[digests[index]].add(f"'{split.classes[split.labels[index]]}'")
    conflicts = np.array([index for index in split.labeled if len(names_by_digest[digests[index]]) > 1], dtype=np.int64)
    labels, issues = split.labels.copy(), list(split.problems)
    labels[conflicts] = UNKNOWN_LABEL
    for index in conflicts:
        class_names = ", ".join(sorted(names_by_digest[digests[index]]))
        reason = f"used with no label: conflicting labels {class_names} on identical images"
        issues.append(DataIssue(split.names[index], reason, skipped=False))
    labeled, unlabeled = np.setdiff1d(split.labeled, conflicts), np.union1d(split.unlabeled, conflicts)
    return replace(split, labels=labels, labeled=labeled, unlabeled=unlabeled, problems=issues)


def _validate_labeled_set(split: Split) -> Split:
    """Require 2 classes with labels, and return `split` with notes on empty classes and duplicate images."""
    counts, notes = dict(zip(split.classes, split.labeled_counts, strict=True)), list(split.notes)
    if len(labeled_classes := [name for name, count in counts.items() if count]) < 2:
        message = f"training needs at least 2 classes with labels, and has only {labeled_classes}"
        remedy = "Label another class, or give no labels and cluster with --method foc"
        raise InputError(". ".join([message, *notes, *describe_issues(split.problems, 3), remedy]))
    if empty_classes := [name for name, count in counts.items() if not count]:
        notes.append(f"No usable image is labeled as {', '.join(empty_classes)}, so the model will never predict that")
    labeled_digests = {split.content_digests[index] for index in split.labeled}
    if duplicate_count := sum(split.content_digests[index] in labeled_digests for index in split.unlabeled_only):
        notes.append(f"{duplicate_count} unlabeled images are identical to labeled ones")
    return replace(split, notes=notes)
