"""Writes a comparison's summary tables and HTML report. The only input is its comparison.json."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path
from statistics import fmean

from ..errors import InputError
from ..functional.statistics import SummaryStatistics, compute_accuracy_at_ratio
from ..reports import charts
from ..reports.run_report import get_template_environment
from ..runs.csv_io import open_csv_output, write_rows
from ..runs.directory import REPORT, RunDirectory
from .records import CompletedRun, read_comparison_record
from .summary import ComparisonSummary, GridPoint

type CaptionedChart = tuple[str, charts.Chart | None]

_TEST_IMBALANCE_RATIOS = (100, 30, 10, 3, 1, -3, -10, -30, -100)


@dataclass(frozen=True)
class HeatMap:
    """The mean balanced accuracy of `method` over two numeric sweeps.

    Attributes:
        method: The method's name.
        caption: The values of the other sweeps.
        row_sweep: The name of the sweep along the rows.
        column_sweep: The name of the sweep along the columns.
        column_values: The values of `column_sweep`.
        means_by_row: For each value of `row_sweep`, the mean in each column, or None if all its runs failed.
    """

    method: str
    caption: str
    row_sweep: str
    column_sweep: str
    column_values: list[str]
    means_by_row: dict[str, list[float | None]]


def write_comparison(directory: RunDirectory) -> Path:
    """Write summary.csv, summary.md, summary.tex and the report in `directory`, and return the report's path.

    Raises `InputError` if the comparison has not finished.
    """
    summary = ComparisonSummary(read_comparison_record(directory))
    if not summary.runs:
        raise InputError(f"the comparison in {directory.path} has not finished. Repeat its compare command to resume")
    with open_csv_output(directory / "summary.csv") as file:
        write_rows(file, summary.build_csv_rows())
    directory.write_text("summary.md", summary.format_markdown(), is_editable=True)
    directory.write_text("summary.tex", summary.format_latex(), is_editable=True)
    min_mean, mean_span = _compute_color_scale(summary)
    template = get_template_environment().get_template("comparison.html")
    page = template.render(
        name=directory.path.resolve().name,
        summary=summary,
        SummaryStatistics=SummaryStatistics,
        sweep_charts=list(_build_sweep_charts(summary)),
        heat_maps=list(_build_heat_maps(summary)),
        min_mean=min_mean,
        mean_span=mean_span,
        test_imbalance_charts=list(_build_test_imbalance_charts(summary)),
    )
    directory.write_text(REPORT, page)
    return directory / REPORT


def _list_numeric_values(summary: ComparisonSummary, axis: int) -> list[str] | None:
    """Return the values of the sweep at index `axis` in ascending order, or None unless they are two or more numbers.

    A negative imbalance ratio sorts before 1, as the reciprocal that it denotes would.
    """
    values = list(dict.fromkeys(grid_point[axis] for grid_point in summary.grid_points))
    try:
        return sorted(values, key=float) if len(values) > 1 else None
    except ValueError:
        return None


def _slice_grid(summary: ComparisonSummary, axes: tuple[int, ...]) -> dict[str, dict[GridPoint, GridPoint]]:
    """Group the grid points by a caption of their values outside `axes`, and key them by their values on `axes`."""
    slices: dict[str, dict[GridPoint, GridPoint]] = {}
    for grid_point in summary.grid_points:
        fixed_values = (f"{summary.sweeps[axis]}={value}" for axis, value in enumerate(grid_point) if axis not in axes)
        slices.setdefault(", ".join(fixed_values), {})[tuple(grid_point[axis] for axis in axes)] = grid_point
    return slices


def _compute_mean_accuracy(summary: ComparisonSummary, method: str, grid_point: GridPoint) -> float | None:
    accuracy = summary.compute_statistics(method, grid_point)
    return accuracy.mean if accuracy else None


def _build_sweep_charts(summary: ComparisonSummary) -> Iterator[CaptionedChart]:
    """Yield a chart of balanced accuracy against each numeric sweep, for each combination of the other sweeps."""
    for axis, sweep in enumerate(summary.sweeps):
        if not (values := _list_numeric_values(summary, axis)):
            continue
        for caption, grid_points in _slice_grid(summary, (axis,)).items():
            series = {
                method: [_compute_mean_accuracy(summary, method, grid_points[value,]) for value in values]
                for method in summary.methods
            }
            yield caption, charts.build_line_chart(values, series, sweep, "balanced accuracy")


def _compute_color_scale(summary: ComparisonSummary) -> tuple[float, float]:
    """Return the minimum and the span of the color scale of all heat maps. The span is infinite in place of 0."""
    means = [
        mean
        for method, grid_point in product(summary.methods, summary.grid_points)
        if (mean := _compute_mean_accuracy(summary, method, grid_point)) is not None
    ]
    min_mean, max_mean = min(means, default=0), max(means, default=1)
    return min_mean, max_mean - min_mean or math.inf


def _build_heat_maps(summary: ComparisonSummary) -> Iterator[HeatMap]:
    """Yield a heat map for each pair of numeric sweeps, combination of the other sweeps, and method."""
    for axes in combinations(range(len(summary.sweeps)), 2):
        row_values, column_values = (_list_numeric_values(summary, axis) for axis in axes)
        if not (row_values and column_values):
            continue
        row_sweep, column_sweep = (summary.sweeps[axis] for axis in axes)
        for (caption, grid_points), method in product(_slice_grid(summary, axes).items(), summary.methods):
            means_by_row = {
                row: [_compute_mean_accuracy(summary, method, grid_points[row, column]) for column in column_values]
                for row in row_values
            }
            yield HeatMap(method, caption, row_sweep, column_sweep, column_values, means_by_row)


def _build_test_imbalance_charts(summary: ComparisonSummary) -> Iterator[CaptionedChart]:
    """Yield a chart of accuracy against the test set's imbalance ratio, for each grid point."""
    ratios = list(map(str, _TEST_IMBALANCE_RATIOS))
    for grid_point in summary.grid_points:
        series = {method: _compute_accuracies(summary.get_runs(method, grid_point)) for method in summary.methods}
        chart = charts.build_line_chart(ratios, series, "imbalance ratio of the test set", "accuracy")
        yield summary.format_grid_point(grid_point), chart


def _compute_accuracies(runs: list[CompletedRun]) -> list[float | None]:
    """Return the mean accuracy of `runs` at each of `_TEST_IMBALANCE_RATIOS`. Each is None if `runs` is empty."""
    return [
        fmean(compute_accuracy_at_ratio(run["recall"], run["labeled_counts"], ratio) for run in runs) if runs else None
        for ratio in _TEST_IMBALANCE_RATIOS
    ]
