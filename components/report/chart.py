"""Curves to the coordinates of a line chart. However long a run is, its chart has a bounded size."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshtune.components.report.run import Series

WIDTH, HEIGHT = 1000, 400
"""Of the plot area, in the units of `Curve`. The page stretches it."""
_MOST_POINTS = 300
_MOST_DOTS = 30
_RANGE_FOR_A_LOG_SCALE = 30


class Curve(NamedTuple):
    run: int
    is_validation: bool
    line: str
    """An SVG path through each value, or through each stretch's mean."""
    band: str
    """An SVG path around each stretch's lowest and highest value, so that no spike is lost. Empty for few values."""
    dots: str
    readings: list[tuple[int, int, str]]
    """For the pointer: each stretch's first step, its last step, and its value in words."""


class Tick(NamedTuple):
    share: float
    """Of the way along its axis."""
    label: str


@dataclass(frozen=True)
class Chart:
    key: str
    title: str
    notes: list[str]
    last_step: int
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    curves: list[Curve]


def number(value: float) -> str:
    """Four significant digits, or the whole number."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else _short(value, 4)


def draw(
    key: str,
    title: str,
    by_run: Mapping[int, Series],
    last_step: int,
    from_zero: bool,
    validation: Mapping[int, Series] | None = None,
) -> Chart:
    given = {(run, False): series for run, series in by_run.items()}
    given |= {(run, True): series for run, series in (validation or {}).items()}
    finite = {whose: series.finite() for whose, series in given.items()}
    values = np.concatenate([series.values for series in finite.values()])
    axis = _ValueAxis(values if len(values) else np.zeros(1), from_zero)
    stretch = -(-last_step // _MOST_POINTS)
    curves = [_curve(whose, series, stretch, last_step, axis) for whose, series in finite.items() if len(series.steps)]

    notes = ["log scale"] if axis.is_log else []
    if any(curve.band for curve in curves):
        notes.append(f"mean and range per {stretch:,} steps")
    if missing := sum(len(series.values) for series in given.values()) - len(values):
        notes.append(f"{missing:,} not finite")
    spacing = max(1, round(_spacing(last_step)))
    x_ticks = [Tick(step / last_step, _label(step)) for step in range(0, last_step + 1, spacing)]
    return Chart(key, title, notes, last_step, x_ticks, axis.ticks, curves)


class _ValueAxis:
    def __init__(self, values: NDArray[np.float64], from_zero: bool) -> None:
        low, high = float(values.min()), float(values.max())
        # On a linear axis, one spike would press everything else onto the floor.
        self.is_log = not from_zero and low > 0 and high > _RANGE_FOR_A_LOG_SCALE * float(np.median(values))
        if self.is_log:
            low, high = math.log10(low), math.log10(high)
        elif from_zero or high - low <= 1e-6 * abs(high):
            low, high = min(low, 0), max(high, 0)
        spacing = _spacing(high - low or 1)
        spacing = max(1, spacing) if self.is_log else spacing
        first = math.floor(low / spacing)
        count = max(1, math.ceil(high / spacing - 1e-9) - first)
        self._low, self._span = first * spacing, count * spacing
        marks = [(first + index) * spacing for index in range(count + 1)]
        self.ticks = [
            Tick(index / count, _label(10.0**mark if self.is_log else mark)) for index, mark in enumerate(marks)
        ]

    def y(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return HEIGHT * (1 - ((np.log10(values) if self.is_log else values) - self._low) / self._span)


def _curve(whose: tuple[int, bool], series: Series, stretch: int, last_step: int, axis: _ValueAxis) -> Curve:
    steps, values = series
    is_thinned = len(steps) > _MOST_POINTS
    starts = np.unique((steps - 1) // stretch if is_thinned else steps, return_index=True)[1]
    ends = np.append(starts[1:], len(steps))
    means = np.add.reduceat(values, starts) / (ends - starts)
    lows, highs = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    firsts, lasts = steps[starts], steps[ends - 1]

    def points(heights: NDArray[np.float64]) -> list[str]:
        across = (firsts + lasts) / 2 / last_step * WIDTH
        return [f"{x:.1f},{y:.1f}" for x, y in zip(across.tolist(), axis.y(heights).tolist(), strict=True)]

    words = [
        number(mean) if low == high else f"{number(mean)} ({number(low)} to {number(high)})"
        for mean, low, high in zip(means, lows, highs, strict=True)
    ]
    return Curve(
        *whose,
        line="M" + " ".join(points(means)),
        band="M" + " ".join(points(highs) + points(lows)[::-1]) + "z" if is_thinned else "",
        dots="".join(f"M{point}h0" for point in points(means)) if len(steps) <= _MOST_DOTS or whose[1] else "",
        readings=list(zip(firsts.tolist(), lasts.tolist(), words, strict=True)),
    )


def _spacing(span: float) -> float:
    """1, 2 or 5 times a power of ten, which cuts `span` into at most five parts."""
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power * 5 >= span * (1 - 1e-9))


def _label(value: float) -> str:
    for unit, suffix in ((1e6, "M"), (1e3, "k")):
        if unit <= abs(value) < 1000 * unit and value % (unit / 10) == 0:
            return f"{value / unit:g}{suffix}"
    return _short(value, 8)


def _short(value: float, digits: int) -> str:
    if value and not 1e-3 <= abs(value) < 1e7:
        mantissa, _, exponent = f"{value:.{digits - 1}e}".partition("e")
        return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}" if exponent else mantissa
    return f"{value:,.{digits}g}"
