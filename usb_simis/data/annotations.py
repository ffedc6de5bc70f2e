"""Resolves a reader's annotations to a validated `Source`, which has each file once, with its split and label."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from .. import limits
from ..errors import InputError
from ..registry import register_dataset
from ..settings.schema import Settings, TableSettings
from .class_merging import build_class_mapping
from .label_names import describe_similar_names, find_misspellings, find_no_label_names
from .readers.annotation import AnnotationSet
from .readers.detection import read_data, resolve_existing_path
from .source import DataIssue, Part, Provenance, Source, check_class_count

type VoteCounts = Counter[str]  # By class name. Counts may be fractional, although Counter's type says int.
type VotesByImage = dict[tuple[str, str], VoteCounts]  # By split name and path.

_DEFAULT_CLUSTER_COUNT = 10
_MISSING_FILE = "no such file"


@register_dataset("folder")
def read_folder_source(settings: Settings) -> Source:
    """Read `settings.data_dir`. If it has no labels and the algorithm requires none, the classes are numbered."""
    source = read_source(settings.data_dir, settings, requires_labels=settings.traits.requires_labels)
    if source.classes:
        return source
    classes = [f"group {index + 1}" for index in range(settings.num_classes or _DEFAULT_CLUSTER_COUNT)]
    note = f"No image has a label, so the classes are num_classes={len(classes)} groups that the model finds"
    return replace(source, classes=classes, notes=[*source.notes, note])


def read_source(
    data: str | os.PathLike[str],
    settings: TableSettings,
    class_mapping: dict[str, str] | None = None,
    requires_labels: bool = True,
    known_classes: Collection[str] = (),
) -> Source:
    """Read the images and labels of a directory or a table.

    Args:
        data: The path of the directory or table.
        settings: How to read it.
        class_mapping: To evaluate a model, its merged classes (`Source.renamed`). None reads the data for training,
            where every class must occur in the training split, at least as a minority vote.
        requires_labels: False to accept data that has images but no labels or votes.
        known_classes: To evaluate a model, its class names, none of which is interpreted as "no label".

    Raises:
        InputError: If the data is ambiguous, has no usable labels, or has a class in a held-out split only.
    """
    path, is_training = resolve_existing_path(data), class_mapping is None
    annotations = read_data(path, settings)
    raw_votes, issues = count_votes(annotations)
    new_names = {name for counts in raw_votes.values() for name in counts} - {*known_classes, *(class_mapping or ())}
    _remove_votes(raw_votes, find_no_label_names(new_names, settings.no_label_names))
    class_mapping = (class_mapping or {}) | build_class_mapping(_compute_class_sizes(raw_votes), settings)
    if is_training:
        issues += _remove_misspellings(raw_votes, annotations, {*class_mapping, *settings.new_classes})
    votes = raw_votes
    if class_mapping:
        votes = {key: rename_classes(counts, class_mapping) for key, counts in raw_votes.items()}
    labeled_splits = ["train"] if is_training else ["train", "val", "test"]
    class_names = {name for (split_name, _), counts in votes.items() if split_name in labeled_splits for name in counts}
    check_class_count(class_names, str(data))

    labels_by_split: dict[str, dict[str, str]] = defaultdict(dict)  # Split name -> path -> class name.
    groups = {entry.path: entry.group for entry in annotations.entries if entry.group}
    provenance = {entry.path: entry.provenance for entry in annotations.entries if entry.votes}
    disputed_count = cluster_label_count = 0
    for (split_name, file), counts in sorted(votes.items(), key=lambda item: item[0][1].split(os.sep)):
        min_agreement = settings.vote_agreement if split_name == "train" or not annotations.is_vote_table else 0
        label = _find_majority_label(counts, min_agreement)
        if label is not None:
            labels_by_split[split_name][file] = label
        elif split_name != "train":
            reason = _describe_conflict(counts) if counts.total() else "it has no label"
            issues.append(DataIssue(file, f"not scored: {reason}"))
        elif cluster_name := annotations.cluster_labels.get(file):
            labels_by_split[split_name][file] = label = class_mapping.get(cluster_name, cluster_name)
            class_names.add(label)
            cluster_label_count += 1
            provenance[file] = Provenance.CLUSTER
        else:
            labels_by_split["unlabeled"][file] = ""
            disputed_count += bool(counts.total())
            if counts.total() and not annotations.is_vote_table:
                issues.append(DataIssue(file, f"used with no label: {_describe_conflict(counts)}", skipped=False))
    for file, label in (labels_by_split["val"] | labels_by_split["test"]).items():
        if label not in class_names:
            raise InputError(f"{file} is in class '{label}', which has no training image")

    notes = [*annotations.notes, *describe_similar_names(class_names)]
    if disputed_count and annotations.is_vote_table:
        notes.append(
            f"{disputed_count} images have less agreement than vote_agreement={settings.vote_agreement:g}, "
            "so they are unlabeled"
        )
    if annotations.cluster_labels:
        notes.append(f"{cluster_label_count} training images that had no label take their cluster's name")
    has_labels = any(labels_by_split[split_name] for split_name in labeled_splits)
    has_unlabeled_images = bool(labels_by_split["unlabeled"])
    if not has_labels and (requires_labels or class_names or not has_unlabeled_images):
        raise _build_no_labels_error(str(data), notes, issues, has_unlabeled_images)
    class_indices = {name: index for index, name in enumerate(sorted(class_names))}

    def build_part(split_name: str) -> Part:
        labels = labels_by_split[split_name]
        keys = [("train" if split_name == "unlabeled" else split_name, file) for file in labels]
        return Part(
            images=list(labels),
            labels=None if split_name == "unlabeled" else [class_indices[name] for name in labels.values()],
            votes=build_vote_matrix([votes[key] for key in keys], class_indices) if annotations.is_vote_table else None,
            kinds=[_find_plurality_label(raw_votes[key]) for key in keys] if class_mapping else None,
            groups=[groups.get(file, "") for file in labels] if groups else None,
            provenance=[provenance[file] for file in labels] if split_name == "train" else None,
        )

    root = path if path.is_dir() else path.parent
    train, unlabeled, val, test = map(build_part, ("train", "unlabeled", "val", "test"))
    return Source(list(class_indices), train, unlabeled, val, test, issues, notes, str(root), class_mapping)


def count_votes(annotations: AnnotationSet) -> tuple[VotesByImage, list[DataIssue]]:
    """Return the vote counts of each existing image in `annotations`, and its issues plus one per missing file."""
    votes: VotesByImage = {}
    missing_files: dict[str, DataIssue] = {}
    for entry in annotations.entries:
        key = entry.split_name, entry.path
        if key not in votes and entry.source_location and not os.path.isfile(entry.path):
            reason = f"{_MISSING_FILE} ({entry.source_location})" if entry.path else "the row names no image"
            issue = DataIssue(entry.path or entry.source_location, reason)
            missing_files.setdefault(issue.path, issue)
            continue
        counts = votes.setdefault(key, Counter())
        for name, count in entry.votes:
            counts[name] += count  # type: ignore[assignment]
    return votes, [*annotations.issues, *missing_files.values()]


def rename_classes(vote_counts: VoteCounts, class_mapping: dict[str, str]) -> VoteCounts:
    """Return `vote_counts` with the names replaced by `class_mapping`, and the counts of merged classes summed."""
    merged_counts: VoteCounts = Counter()
    for name, count in vote_counts.items():
        merged_counts[class_mapping.get(name, name)] += count
    return merged_counts


def build_vote_matrix(vote_counts: list[VoteCounts], class_indices: dict[str, int]) -> NDArray[np.float32]:
    """Return the N `vote_counts` as an (N, K) matrix. Votes for a name that is not in `class_indices` are dropped."""
    matrix = np.zeros((len(vote_counts), len(class_indices)), dtype=np.float32)
    for row, counts in zip(matrix, vote_counts, strict=True):
        for name in counts.keys() & class_indices.keys():
            row[class_indices[name]] = counts[name]
    return matrix


def _remove_votes(votes: VotesByImage, names: Collection[str]) -> None:
    for counts in votes.values() if names else ():
        for name in counts.keys() & names:
            del counts[name]


def _remove_misspellings(votes: VotesByImage, annotations: AnnotationSet, accepted_names: set[str]) -> list[DataIssue]:
    """Remove the `votes` for names that are probably misspelled, and return an issue for each of their images."""
    image_counts = Counter(name for counts in votes.values() for name, count in counts.items() if count)
    if len(image_counts) > limits.MAX_CLASSES:
        return []
    candidate_names = (annotations.user_entered_names & image_counts.keys()) - accepted_names
    misspellings = find_misspellings(image_counts, candidate_names, annotations.added_class_names)
    issues = [
        DataIssue(
            file,
            f"label '{name}' is not used, because it looks like a misspelling of '{misspellings[name]}'. "
            f"""Correct it, or set new_classes='["{name}"]'""",
            skipped=False,
        )
        for (_, file), counts in (votes.items() if misspellings else ())
        for name in sorted(counts.keys() & misspellings.keys())
    ]
    _remove_votes(votes, misspellings)
    return issues


def _compute_class_sizes(votes: VotesByImage) -> dict[str, float]:
    """Return the number of training images of every class, where an image is divided in proportion to its votes."""
    sizes: dict[str, float] = defaultdict(float)
    for (split_name, _), counts in votes.items():
        for name, count in counts.items():
            sizes[name] += count / counts.total() if count and split_name == "train" else 0
    return sizes


def _find_majority_label(counts: VoteCounts, min_agreement: float) -> str | None:
    """Return the class with the most votes, or None for a tie or a fraction of the votes below `min_agreement`."""
    (label, first_count), (_, second_count) = [*counts.most_common(2), ("", 0), ("", 0)][:2]
    return label if first_count > second_count and first_count >= (min_agreement - 1e-9) * counts.total() else None


def _find_plurality_label(counts: VoteCounts) -> str:
    """Return the class with the most votes. A tie goes to the first name in sorted order."""
    return max(sorted(counts), key=counts.__getitem__, default="")


def _describe_conflict(counts: VoteCounts) -> str:
    return "conflicting labels " + ", ".join(f"'{name}'" for name in sorted(+counts))


def _build_no_labels_error(
    data_name: str, notes: list[str], issues: list[DataIssue], has_unlabeled_images: bool
) -> InputError:
    causes = list(notes) or ["Expected train/<class>/ or <class>/ directories of images, or a table of labels"]
    if issues:
        causes.append(f"The first of {len(issues)} problems is {issues[0].path}: {issues[0].problem}")
    if any(issue.problem.startswith(_MISSING_FILE) for issue in issues):
        causes.append("A table's paths are relative to its directory. For bare file names, pass the table as --labels")
    elif has_unlabeled_images:
        causes.append("To cluster images that have no labels, use --method foc")
    return InputError(". ".join([f"{data_name} has no labeled images", *causes]))
