"""Computes the pixel coordinates of the points and ticks in a page's SVG charts."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

WIDTH, HEIGHT = 460, 260
LEFT, RIGHT, TOP, BOTTOM = 70, 440, 12, 218  # The edges of the plot area.


class Point(NamedTuple):
    """A point at `x` and `y`, which shows `tooltip` under the pointer."""

    x: float
    y: float
    tooltip: str


@dataclass(frozen=True)
class Chart:
    """A chart in pixel coordinates, which parts.html draws.

    `x_ticks` and `y_ticks` are (coordinate, text) pairs, and `x_label` and `y_label` are the titles of the axes.
    If `has_lines`, a line joins the points of each of `series`.
    """

    series: list[list[Point]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    x_label: str
    y_label: str
    has_lines: bool = True


def compute_ticks(low: float, high: float) -> list[float]:
    """Return about five round numbers that cover the range from `low` to `high`."""
    min_step = (high - low or abs(high) or 1) / 5
    power = 10 ** math.floor(math.log10(min_step))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_step * (1 - 1e-9))
    first_index = math.floor(low / step + 1e-9)
    last_index = max(first_index + 1, math.ceil(high / step - 1e-9))
    return [index * step for index in range(first_index, last_index + 1)]


def _build_scale(
    ticks: Sequence[float], start: int, end: int, transform: Callable[[float], float] = float
) -> Callable[[float], float]:
    """Return a function that maps the range of `ticks` to the pixels `start` to `end`, linearly after `transform`."""
    low, high = transform(ticks[0]), transform(ticks[-1])
    return lambda value: round(start + (end - start) * (transform(value) - low) / (high - low), 1)


def build_chart(
    points: Sequence[Point], x_label: str, y_label: str, is_fraction: bool = False, has_log_x: bool = False
) -> Chart:
    """Return a chart of `points`, with the axis titles `x_label` and `y_label`.

    If `is_fraction`, the y axis runs from 0 to 100%. If `has_log_x`, the x axis is logarithmic and the chart is a
    scatter plot. Otherwise a line joins the points.
    """
    max_x, max_y = max(point.x for point in points), max(point.y for point in points)
    x_ticks = [10**power for power in range(len(str(int(max_x))) + 1)] if has_log_x else compute_ticks(0, max_x)
    y_ticks = compute_ticks(0, 1 if is_fraction else max_y)
    scale_x = _build_scale(x_ticks, LEFT, RIGHT, math.log if has_log_x else float)
    scale_y = _build_scale(y_ticks, BOTTOM, TOP)
    return Chart(
        series=[[Point(scale_x(x), scale_y(y), tooltip) for x, y, tooltip in points]],
        x_ticks=[(scale_x(tick), f"{tick:,g}") for tick in x_ticks],
        y_ticks=[(scale_y(tick), f"{tick:.0%}" if is_fraction else f"{tick:,g}") for tick in y_ticks],
        x_label=x_label,
        y_label=y_label,
        has_lines=not has_log_x,
    )


def build_line_chart(
    x_values: Sequence[str], series: Mapping[str, Sequence[float | None]], x_label: str, y_label: str
) -> Chart | None:
    """Return a chart with a line for each of `series`, or None if they have no values.

    Each series has a fraction or None for each of `x_values`, which are evenly spaced. `x_label` and `y_label` are the
    titles of the axes.
    """
    known_values = [value for values in series.values() for value in values if value is not None]
    if not known_values:
        return None
    y_ticks = compute_ticks(min(known_values), max(known_values))
    scale_x, scale_y = _build_scale([0, len(x_values) - 1], LEFT, RIGHT), _build_scale(y_ticks, BOTTOM, TOP)
    return Chart(
        series=[
            [
                Point(scale_x(index), scale_y(value), f"{name} at {x_values[index]}: {value:.1%}")
                for index, value in enumerate(values)
                if value is not None
            ]
            for name, values in series.items()
        ],
        x_ticks=[(scale_x(index), text) for index, text in enumerate(x_values)],
        y_ticks=[(scale_y(tick), f"{100 * tick:.4g}%") for tick in y_ticks],
        x_label=x_label,
        y_label=y_label,
    )
