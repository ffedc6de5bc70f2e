"""The types of results.json, split.json and review.json. Every field name is a stored key."""

from typing import Literal, NotRequired, TypedDict

from ..functional.cluster_metrics import FuzzyMetrics
from ..functional.metrics import MetricsSummary


class SplitMetrics(MetricsSummary, FuzzyMetrics):
    """The metrics of one held-out split."""

    balanced_accuracy_interval: NotRequired[float]  # Half the width of the 95% interval, if cross-validated.


class ClusterSummary(TypedDict):
    """How the training images are distributed over `count` clusters."""

    count: int
    in_use: int  # The number of clusters that have images.
    largest_share: float  # The fraction of the images in the largest cluster.
    classes: list[str]  # Each cluster's class.
    warnings: list[str]


class RunResults(TypedDict):
    """results.json: what was trained, and the metrics of each held-out split that the data has."""

    format: int
    method: str
    algorithm: str  # The base algorithm.
    seed: int
    steps: int
    model_step: int  # The step of the saved model.
    seconds: float
    classes: list[str]
    val: NotRequired[SplitMetrics]
    test: NotRequired[SplitMetrics]
    cross_validated: NotRequired[SplitMetrics]
    clusters: NotRequired[ClusterSummary]


class IssueRecord(TypedDict):
    """The file at `path`, and the `problem` because of which it is not fully used."""

    path: str
    problem: str


class SplitRecord(TypedDict):
    """split.json: the items of each split, as names or as indices into one of USB's datasets.

    A run on the user's own loaders lists no items.
    """

    format: int
    classes: list[str]
    labeled_counts: list[int]
    labeled: NotRequired[list[str | int]]
    unlabeled: NotRequired[list[str | int]]
    val: NotRequired[list[str | int]]
    test: NotRequired[list[str | int]]
    skipped: list[IssueRecord]
    conflicts: list[IssueRecord]  # Files that are used in part.
    notes: list[str]
    fingerprints: dict[str, str]  # Digests of the data, which must match when the run resumes.
    provenance: NotRequired[list[str]]  # Of each label. Format 1 lacks it.


class ImageEntry(TypedDict):
    """An image that the report shows, with its predicted `label` and its `confidence`."""

    image: str
    label: str
    confidence: float
    jpeg: NotRequired[str]  # A thumbnail in base64.
    given: NotRequired[str]  # For a probable label error, the label in the data.


class ConfidenceRow(TypedDict):
    """The fraction (`share`) and the `accuracy` of the predictions whose confidence reaches the threshold `least`."""

    least: float
    share: float
    accuracy: float


class HeldOutSummary(TypedDict):
    """The figures of a held-out split that results.json lacks."""

    interval: float  # Half the width of the 95% interval of the balanced accuracy.
    confusion: list[list[int]]  # The nonzero cells, as [true label, predicted label, count].
    by_confidence: list[ConfidenceRow]


class ScoredSplit(HeldOutSummary):
    """The split that the report describes. `role` is its key in results.json."""

    role: Literal["val", "test", "cross_validated"]


class CalibrationRecord(TypedDict):
    """The `temperature` of the saved model, and the `source` that it was fitted on, if there was one."""

    temperature: float
    source: Literal["val", "cross_validated"] | None


class ImageReview(TypedDict, total=False):
    """The part of review.json about single images. Counts and fractions have an element for each class."""

    suspects: list[ImageEntry]  # Probable label errors.
    suspects_judged_unseen: bool  # Whether they were found with out-of-fold logits.
    predicted_counts: list[int]  # In the unlabeled set.
    estimated_shares: list[float]  # The estimated class prior of the unlabeled set.
    label_next: list[ImageEntry]
    added_counts: list[int]  # Of the pseudo-labels that SimiS last added.
    added: dict[str, list[ImageEntry]]  # Examples of those, by class.


class RunReview(ImageReview):
    """review.json: everything that the report shows and the other files lack."""

    format: int
    calibration: NotRequired[CalibrationRecord]  # Format 1 lacks it.
    scored: NotRequired[ScoredSplit]
    gallery: NotRequired[str]  # The name of the gallery's directory.
    label_next_file: NotRequired[str | None]
