"""The types of comparison.json. Every field name is a stored key."""

from typing import Literal, NotRequired, TypedDict, cast, final

from ..runs.directory import COMPARISON, RunDirectory
from ..settings.yaml_files import SettingsDict


class RunIdentity(TypedDict):
    """The position of a run in the grid."""

    name: str  # The run directory, relative to the comparison's directory.
    method: str
    seed: int
    point: dict[str, str]  # The value of each sweep.


@final
class FailedRun(RunIdentity):
    """A run that has no metrics, for the reason in `failure`."""

    failure: str


@final
class CompletedRun(RunIdentity):
    """A run that finished and was evaluated."""

    seconds: float
    steps: int
    trained: str  # The method that was trained, which differs from `method` after a fallback.
    role: Literal["val", "test"]  # The split that was evaluated.
    balanced_accuracy: float
    recall: list[float | None]  # By class. None for a class with no images in the evaluated split.
    labeled_counts: list[int]
    split: str  # A digest of the items of all splits.


type RunRecord = CompletedRun | FailedRun


class ComparisonRecord(TypedDict):
    """The content of comparison.json. `runs` is empty until the comparison has finished."""

    settings: NotRequired[dict[str, SettingsDict]]  # By run name, including the runs of earlier invocations.
    sweeps: list[str]
    runs: list[RunRecord]


def read_comparison_record(directory: RunDirectory) -> ComparisonRecord:
    """Return the comparison.json in `directory`."""
    return cast(ComparisonRecord, directory.read_json(COMPARISON))


def write_comparison_record(directory: RunDirectory, record: ComparisonRecord) -> None:
    """Write `record` as the comparison.json in `directory`."""
    directory.write_json(COMPARISON, dict(record))
