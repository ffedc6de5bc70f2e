"""Prints the results of the commands to standard output."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Final, Literal

if TYPE_CHECKING:
    from ..comparison.summary import ComparisonSummary
    from ..data.summary import DataSummary
    from ..inference.evaluation import EvaluationResult
    from ..runs.schemas import RunResults, SplitMetrics

_TITLE_BY_RESULT_KEY: dict[Literal["val", "test", "cross_validated"], str] = {
    "val": "val",
    "test": "test",
    "cross_validated": "the frozen model, cross-validated",
}
_SPLIT_NAMES: Final = ("labeled", "unlabeled", "val", "test")
_CLASSIFICATION_METRICS: Final = ("balanced_accuracy", "tail_accuracy", "accuracy", "macro_f1")
_CLUSTER_METRICS: Final = ("consistency", "purity")


def print_training_results(results: RunResults, run_path: Path) -> None:
    """Print the metrics of each evaluated split in `results`, the content of the results.json in `run_path`."""
    for key, title in _TITLE_BY_RESULT_KEY.items():
        if key in results:
            print(_format_metrics(title, results[key]))
    gallery_note = ", which links to the cluster gallery" if "clusters" in results else ""
    print(f"Saved in {run_path}. Open its report.html{gallery_note}")


def print_comparison_summary(summary: ComparisonSummary, report_path: Path) -> None:
    """Print the table and the warnings of `summary`, followed by `report_path`."""
    print(summary.format_markdown(), *summary.list_warnings(), f"See {report_path}", sep="\n")


def print_data_summary(summary: DataSummary) -> None:
    """Print the split sizes, class counts, notes and problems in `summary`."""
    print(", ".join(f"{summary[split_name]} {split_name}" for split_name in _SPLIT_NAMES))
    print(f"{len(summary['classes'])} classes, imbalance ratio {summary['imbalance_ratio']:.1f}")
    _print_class_values(dict(sorted(summary["classes"].items(), key=lambda item: -item[1])))
    print(*summary["notes"], f"Problems: {len(summary['problems'])}", sep="\n")
    for issue in summary["problems"]:
        print(f"  {issue['path']}: {issue['problem']}")


def print_evaluation(metrics: EvaluationResult) -> None:
    """Print the overall metrics and the recall of each class in `metrics`."""
    print(_format_metrics(metrics["split"], metrics))
    recalls = metrics["recall"].items()
    _print_class_values({name: "no images" if recall is None else f"recall {recall:.4f}" for name, recall in recalls})


def _print_class_values(values_by_class: Mapping[str, object]) -> None:
    name_width = max(map(len, values_by_class))
    for name, value in values_by_class.items():
        print(f"  {name:{name_width}}  {value}")


def _format_metrics(title: str, metrics: SplitMetrics | EvaluationResult) -> str:
    """Return the `metrics` of one split as a line that starts with `title`."""
    fields: dict[str, str] = {key: f"{key.replace('_', ' ')} {metrics[key]:.4f}" for key in _CLASSIFICATION_METRICS}
    if (interval := metrics.get("balanced_accuracy_interval")) is not None:
        fields["balanced_accuracy"] += f" ± {interval:.4f}"
    if "clusters" in metrics:
        fields |= {key: f"cluster {key} {metrics['clusters'][key]:.4f}" for key in _CLUSTER_METRICS}
    return f"{title}, {metrics['images']} items: {', '.join(fields.values())}"
