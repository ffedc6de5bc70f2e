"""Aggregates a comparison's metrics over seeds, by method and grid point, and formats them as tables."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from ..functional.statistics import SummaryStatistics
from ..settings.traits import get_builtin_traits
from .records import ComparisonRecord, CompletedRun, FailedRun, RunRecord

type GridPoint = tuple[str, ...]  # The value of each sweep.
type Table = list[list[str]]

_MARKDOWN_SPECIAL_CHARACTER = re.compile(r"([\\|<>*`\[\]&])")
_LATEX_ESCAPES = str.maketrans(
    {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"${character}$" for character in "<>|"}
)


class ComparisonSummary:
    """The runs in `record`, grouped by method and grid point. The first of `methods` is the baseline."""

    def __init__(self, record: ComparisonRecord) -> None:
        self.sweeps, self.runs = record["sweeps"], record["runs"]
        self.methods = list(dict.fromkeys(run["method"] for run in self.runs))
        self.grid_points = list(dict.fromkeys(map(_get_grid_point, self.runs)))
        self.failed_runs: list[FailedRun] = [run for run in self.runs if "failure" in run]
        self.completed_runs: list[CompletedRun] = [run for run in self.runs if "failure" not in run]
        self._settings_by_run = record.get("settings", {})
        self._runs_by_method: dict[tuple[str, GridPoint], list[CompletedRun]] = defaultdict(list)
        self._runs_by_seed: dict[tuple[int, GridPoint], list[CompletedRun]] = defaultdict(list)
        for run in self.completed_runs:
            self._runs_by_method[run["method"], _get_grid_point(run)].append(run)
            self._runs_by_seed[run["seed"], _get_grid_point(run)].append(run)

    def get_runs(self, method: str, grid_point: GridPoint) -> list[CompletedRun]:
        """Return the completed runs of `method` at `grid_point`, one for each seed."""
        return self._runs_by_method.get((method, grid_point), [])

    def compute_statistics(
        self,
        method: str,
        grid_point: GridPoint,
        metric: Literal["balanced_accuracy", "seconds", "steps"] = "balanced_accuracy",
    ) -> SummaryStatistics | None:
        """Return the statistics of `metric` over seeds, or None if every run of `method` at `grid_point` failed."""
        runs = self.get_runs(method, grid_point)
        return SummaryStatistics.from_values([run[metric] for run in runs]) if runs else None

    def compute_paired_differences(self, method: str, grid_point: GridPoint) -> list[float]:
        """Return the balanced accuracy of `method` minus the baseline's at `grid_point`, for each common seed."""
        baseline_by_seed = {run["seed"]: run["balanced_accuracy"] for run in self.get_runs(self.methods[0], grid_point)}
        runs = [run for run in self.get_runs(method, grid_point) if run["seed"] in baseline_by_seed]
        return [run["balanced_accuracy"] - baseline_by_seed[run["seed"]] for run in runs]

    def format_grid_point(self, grid_point: GridPoint) -> str:
        """Return `grid_point` as comma-separated KEY=VALUE assignments."""
        return ", ".join(f"{sweep}={value}" for sweep, value in zip(self.sweeps, grid_point, strict=True))

    def list_warnings(self) -> list[str]:
        """Return a message for each condition that biases the metrics or makes the methods less comparable."""
        warnings = []
        if any(run["role"] == "val" for run in self.completed_runs):
            warnings.append(
                "There is no test set, so the metrics are those of the validation set, "
                "which also selected each run's best step"
            )
        for requested, trained in dict.fromkeys((run["method"], run["trained"]) for run in self.completed_runs):
            if requested not in (trained, "none"):
                warnings.append(f"{requested} ran as {trained}; see its log.txt for the reason")
        if methods := _join_methods(self._find_mismatched_runs("split")):
            warnings.append(f"Not every method has the same split: it differs for {methods}")
        if methods := _join_methods(self._find_mismatched_runs("steps")):
            warnings.append(f"Not every method has the same number of steps: it differs for {methods}")
        if methods := _join_methods(self._find_runs_missing_detach_weak()):
            warnings.append(
                f"Not every method has the same training step: detach_weak is off for {methods} and on for the other "
                "semi-supervised methods. Set detach_weak=False to turn it off for all of them"
            )
        return warnings

    def _find_mismatched_runs(self, field: Literal["split", "steps"]) -> Iterator[CompletedRun]:
        """Yield each run whose `field` differs from that of the first run with the same seed and grid point."""
        for first_run, *other_runs in self._runs_by_seed.values():
            yield from (run for run in other_runs if run[field] != first_run[field])

    def _find_runs_missing_detach_weak(self) -> Iterator[CompletedRun]:
        """Yield each run that has `detach_weak` off while another with the same seed and grid point has it on."""
        for runs in self._runs_by_seed.values():
            if any(map(self._get_detach_weak, runs)):
                yield from (run for run in runs if self._get_detach_weak(run) is False)

    def _get_detach_weak(self, run: CompletedRun) -> bool | None:
        """Return the `detach_weak` setting of `run`, or None if it was not saved or `run` used no unlabeled data."""
        settings = self._settings_by_run.get(run["name"], {})
        # Without unlabeled images, a run falls back to a supervised method, which only `trained` records.
        names = (settings.get("algorithm", run["trained"]), run["trained"])
        uses_unlabeled_data = all(get_builtin_traits(name).uses_unlabeled_data for name in names)
        return settings.get("detach_weak") if uses_unlabeled_data else None

    def build_csv_rows(self) -> Iterator[list[str | float | None]]:
        """Yield the header and the rows of summary.csv."""
        yield ["method", "n", "balanced_accuracy_mean", "balanced_accuracy_std", "seconds_mean", *self.sweeps]
        for grid_point in self.grid_points:
            for method in self.methods:
                accuracy = self.compute_statistics(method, grid_point)
                seconds = self.compute_statistics(method, grid_point, "seconds")
                if accuracy and seconds:
                    yield [method, str(accuracy.n), accuracy.mean, accuracy.std, seconds.mean, *grid_point]
                else:
                    yield [method, "0", None, None, None, *grid_point]

    def build_table(self) -> tuple[Table, set[tuple[int, int]]]:
        """Return the table of methods by grid points, and the (row, column) indices of each column's highest mean.

        Row 0 and column 0 are headers.
        """
        seed_count = len({run["seed"] for run in self.runs})
        rows, best_cells = [["Method"], *([method] for method in self.methods)], set()
        for column_index, grid_point in enumerate(self.grid_points, 1):
            rows[0].append(self.format_grid_point(grid_point) or "Balanced accuracy")
            column = [self.compute_statistics(method, grid_point) for method in self.methods]
            max_mean = max((accuracy.mean for accuracy in column if accuracy), default=None)
            for row_index, accuracy in enumerate(column, 1):
                rows[row_index].append(_format_cell(accuracy, seed_count))
                if accuracy and accuracy.mean == max_mean:
                    best_cells.add((row_index, column_index))
        return rows, best_cells

    def format_markdown(self) -> str:
        """Return the table as Markdown."""
        header, *rows = self._build_markup_table(lambda text: _MARKDOWN_SPECIAL_CHARACTER.sub(r"\\\1", text), "**{}**")
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))

    def format_latex(self) -> str:
        """Return the table as a LaTeX `tabular`, which requires the booktabs package."""
        table = self._build_markup_table(lambda text: text.translate(_LATEX_ESCAPES), r"\textbf{{{}}}")
        header, *rows = (" & ".join(row) + r" \\" for row in table)
        begin = rf"\begin{{tabular}}{{l{'r' * len(self.grid_points)}}}"
        return "\n".join([begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])

    def _build_markup_table(self, escape: Callable[[str], str], bold_format: str) -> Table:
        """Return the table with `escape` applied to every cell, and `bold_format` to those with the highest mean."""
        rows, best_cells = self.build_table()
        table = [list(map(escape, row)) for row in rows]
        for row_index, column_index in best_cells:
            table[row_index][column_index] = bold_format.format(table[row_index][column_index])
        return table


def _get_grid_point(run: RunRecord) -> GridPoint:
    return tuple(run["point"].values())


def _join_methods(runs: Iterable[CompletedRun]) -> str:
    return ", ".join(dict.fromkeys(run["method"] for run in runs))


def _format_cell(accuracy: SummaryStatistics | None, seed_count: int) -> str:
    """Format `accuracy` as percentages, with its number of runs if that is below `seed_count`."""
    if accuracy is None:
        return "failed"
    deviation = "" if accuracy.std is None else f" ± {100 * accuracy.std:.1f}"
    run_count = f" ({accuracy.n} of {seed_count})" if accuracy.n < seed_count else ""
    return f"{100 * accuracy.mean:.1f}{deviation}{run_count}"
