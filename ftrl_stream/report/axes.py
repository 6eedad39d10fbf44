"""The axes of the report's charts."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

_TICKS = 5


class Axis(NamedTuple):
    title: str
    low: float
    high: float
    ticks: list[tuple[float, str]]

    def share(self, value: float) -> float:
        """Where `value` lies: 0 at the low end, and 1 at the high end."""
        return min(max((value - self.low) / (self.high - self.low), 0), 1)


def axis_over(title: str, values: Iterable[float], label: Callable[[float], str]) -> Axis:
    """An axis that holds `values`, with ticks at round numbers."""
    known = list(values) or [0]
    low, high = min(known), max(known)
    rough = (high - low or 1) / _TICKS
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    ticks = [step * index for index in range(first, max(math.ceil(high / step), first + 1) + 1)]
    return Axis(title, ticks[0], ticks[-1], [(tick, label(tick)) for tick in ticks])


def short_count(count: float) -> str:
    size, suffix = next(
        ((size, s) for size, s in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if count >= size), (1, "")
    )
    return f"{count / size:.3g}{suffix}"


def short_percent(share: float) -> str:
    return f"{100 * share:.3g}%"
