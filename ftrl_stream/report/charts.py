"""What the report draws, as numbers. The template turns them into SVG."""

import math
from typing import NamedTuple

import numpy as np

from ftrl_stream.config.units import format_duration
from ftrl_stream.join.clicks import DELAY_BOUNDS_MS, ClickDelays
from ftrl_stream.model.quality import BIN_PROBABILITIES, Quality
from ftrl_stream.report.axes import Axis, axis_over, short_count, short_percent
from ftrl_stream.report.curve import Curve

Points = list[tuple[float, float]]

_CURVE_POINTS = 60
_CALIBRATION_POINTS = 12
_POSITIVES_IN_A_POINT = 50  # with fewer, a chart shows only noise
_DELAY_TICKS_MS = {"1s": 1e3, "10s": 1e4, "1m": 6e4, "10m": 6e5, "1h": 3.6e6, "6h": 2.16e7, "1d": 8.64e7}


class Series(NamedTuple):
    name: str
    style: str  # main, faint, guide, dots or bars
    points: Points  # a bar is two: its top corners


class Chart(NamedTuple):
    x: Axis
    y: Axis
    series: list[Series]


def learning_chart(curve: Curve, quality: Quality) -> Chart:
    marks = curve.points(_point_count(quality, _CURVE_POINTS))
    own = [(at, entropy) for at, sums, _ in marks if (entropy := sums.normalized_entropy) is not None]
    so_far = [(at, entropy) for at, _, sums in marks if (entropy := sums.normalized_entropy) is not None]
    x = axis_over("examples", [0, quality.examples], short_count)
    y = axis_over("normalised entropy", [1, *(entropy for _, entropy in own + so_far)], "{:.3g}".format)
    return Chart(
        x,
        y,
        [
            Series("the best constant", "guide", [(x.low, 1), (x.high, 1)]),
            Series("each stretch", "faint", [*own]),
            Series("all examples so far", "main", [*so_far]),
        ],
    )


def calibration_chart(quality: Quality) -> Chart:
    """Each dot holds an equal share of the clicks that were predicted."""
    negatives, positives = quality.histogram.reshape(-1, 2).T
    weights = negatives + positives
    predicted = weights * BIN_PROBABILITIES
    count = _point_count(quality, _CALIBRATION_POINTS)
    groups = ((predicted.cumsum() - predicted / 2) / (predicted.sum() or 1) * count * (1 - 1e-9)).astype(int)
    totals = (np.bincount(groups, column).tolist() for column in (weights, predicted, positives))
    dots = [(said / weight, seen / weight) for weight, said, seen in zip(*totals, strict=True) if weight]
    x = axis_over("predicted", [0, *(value for dot in dots for value in dot)], short_percent)
    diagonal = Series("perfect calibration", "guide", [(0, 0), (x.high, x.high)])
    return Chart(x, x._replace(title="clicked"), [diagonal, Series("examples", "dots", dots)])


def delay_chart(delays: ClickDelays, window_ms: int) -> Chart:
    """Buckets double in width, so the axis counts doublings."""
    edges = np.log2([DELAY_BOUNDS_MS[0] / 2, *DELAY_BOUNDS_MS, 2 * DELAY_BOUNDS_MS[-1]]).tolist()
    window = max(math.log2(window_ms), edges[0])
    shares = (delays.counts / max(delays.counts.sum(), 1)).tolist()
    corners = [
        (min(edge, window), share) for index, share in enumerate(shares) for edge in edges[index : index + 2]
    ]
    ticks = [(at, text) for text, at_ms in _DELAY_TICKS_MS.items() if (at := math.log2(at_ms)) <= window + 1]
    y = axis_over("matched clicks", [0, *shares], short_percent)
    limit = Series(f"the window: {format_duration(window_ms)}", "guide", [(window, 0), (window, y.high)])
    return Chart(Axis("delay", edges[0], window + 1, ticks), y, [Series("clicks", "bars", corners), limit])


def _point_count(quality: Quality, most: int) -> int:
    return min(max(int(quality.total().positives) // _POSITIVES_IN_A_POINT, 3), most)
