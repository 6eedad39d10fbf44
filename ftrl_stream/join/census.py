"""How many impressions each second of event time holds."""

import numpy as np
from msgspec import Struct, field

from ftrl_stream.events import Array


class Census(Struct):
    """Counts by second take the same small room at any rate of traffic."""

    seconds: Array = field(default_factory=lambda: np.empty(0, np.int64))
    counts: Array = field(default_factory=lambda: np.empty(0, np.int64))

    def plus(self, turns_ms: Array) -> "Census":
        if not len(turns_ms):
            return self
        added, counts = np.unique(turns_ms // 1000, return_counts=True)
        # Only the end is merged, so that a long census costs no more than a copy.
        kept = self.seconds.searchsorted(added[0])
        seconds, places = np.unique(np.append(self.seconds[kept:], added), return_inverse=True)
        sums = np.bincount(places, np.append(self.counts[kept:], counts)).astype(np.int64)
        return Census(np.append(self.seconds[:kept], seconds), np.append(self.counts[:kept], sums))

    def since(self, start_ms: int) -> "Census":
        first = self.seconds.searchsorted(start_ms // 1000)
        return Census(self.seconds[first:], self.counts[first:])

    def count(self, seconds: range) -> int:
        first, last = self.seconds.searchsorted([seconds.start, seconds.stop])
        return int(self.counts[first:last].sum())


def seconds_between(start_ms: int, end_ms: int) -> range:
    """The whole seconds that lie strictly between two times."""
    return range(start_ms // 1000 + 1, end_ms // 1000)


def seconds_touching(start_ms: int, end_ms: int) -> range:
    return range(start_ms // 1000, end_ms // 1000 + 1)
