"""Formats the Markdown tables that the scripts in this directory print."""

import statistics
from collections.abc import Iterable, Sequence


def format_mean(values: Iterable[float | None], scale: float = 100, decimals: int = 1) -> str:
    """Format the mean and standard deviation of `values` times `scale`. None is ignored, and no values give ""."""
    scaled = [scale * value for value in values if value is not None]
    deviation = f" ± {statistics.stdev(scaled):.{decimals}f}" if len(scaled) > 1 else ""
    return f"{statistics.mean(scaled):.{decimals}f}{deviation}" if scaled else ""


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print `header` and `rows` as a Markdown table."""
    print(*(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), sep="\n")
