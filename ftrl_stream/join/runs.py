"""The outage guard's second half: clicks that flow but stop matching.

A run of negatives is dropped when it is longer than the stretch that held the 200 positives
before it. So negatives wait here until the next positive clears them.
"""

import numpy as np
from msgspec import Struct, field

from ftrl_stream.events import Array, Events, Reason
from ftrl_stream.join.gaps import CLICKS


class RunCount(Struct):
    examples: int = 0
    # Where in all examples the last positives stood. A dropped run counts as the longest that would pass.
    positives: Array = field(default_factory=lambda: np.empty(0, np.int64))


class Runs:
    def __init__(self, count: RunCount, held: Events) -> None:
        self.count = count
        self._held = [held]
        self.held_count = len(held)

    @property
    def held(self) -> Events:
        return Events.concatenate(self._held)

    def screen(self, examples: Events, flush: bool) -> list[Events]:
        """Return the examples that are cleared or dropped by now, in order. `flush` clears the rest too."""
        first, known = self.count.examples, len(self.count.positives)
        positives = np.append(self.count.positives, first + np.flatnonzero(examples.rows["label"]))

        # Run i lies between bounds[i] and bounds[i + 1]. The last one is still open.
        bounds = np.append(positives, first + len(examples))
        too_long, shortened = _shorten_long_runs(bounds)
        self.count = RunCount(int(shortened[-1]), shortened[-CLICKS - 2 : -1])
        for run in too_long:
            within = slice(max(bounds[run] + 1 - first, 0), bounds[run + 1] - first)
            for part in [examples.take(within), *(self._held if run == known - 1 else [])]:
                part.rows["reason"] = Reason.CLICK_OUTAGE

        if flush or len(positives) <= CLICKS or len(positives) - 1 in too_long:
            return self._release(examples, len(examples))
        if len(positives) > known:
            return self._release(examples, positives[-1] + 1 - first)
        self._hold(examples)
        return []

    def _release(self, examples: Events, count: int) -> list[Events]:
        released, self._held, self.held_count = [*self._held, examples.take(slice(count))], [], 0
        self._hold(examples.take(slice(count, None)))
        return released

    def _hold(self, negatives: Events) -> None:
        if len(negatives):
            self._held.append(negatives)
            self.held_count += len(negatives)


def _shorten_long_runs(bounds: Array) -> tuple[list[int], Array]:
    """The runs that are too long, and `bounds` with those of them that have ended cut to their limit.

    At its full length, a dropped run would let one stray match pass off the rest of an outage as usual.
    Left out altogether, it would keep the limit from ever following a real and steep drop in the click rate.
    """
    too_long: list[int] = []
    bounds = bounds.copy()
    while True:
        excess = bounds[CLICKS + 1 :] - bounds[CLICKS:-1] - 1 - (bounds[CLICKS:-1] - bounds[: -CLICKS - 1])
        runs = np.flatnonzero(excess > 0) + CLICKS
        if not len(runs):
            return too_long, bounds
        too_long.append(run := int(runs[0]))
        if run == len(bounds) - 2:
            return too_long, bounds
        bounds[run + 1 :] -= excess[run - CLICKS]
