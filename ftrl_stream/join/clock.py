"""A partition's clock, and the turns that it gives the partition's records."""

import numpy as np
from msgspec import Struct, field

from ftrl_stream.config import JoinSettings
from ftrl_stream.events import BEGINNING, END, Array, Reason
from ftrl_stream.jit import kernel

STAMPS = 15


class Clock(Struct, frozen=True):
    """The highest median that a partition's last 15 stamps have had. A few wrong stamps move nothing."""

    now_ms: int = BEGINNING
    stamps_ms: Array = field(default_factory=lambda: np.full(STAMPS, BEGINNING))

    @property
    def tip_ms(self) -> int:
        """The best guess at the partition's newest time. The median itself is seven records behind."""
        return max(self.now_ms, int(self.stamps_ms[-1]))

    def assign_turns(self, rows: Array, which: Array, grace_ms: int) -> tuple["Clock", Array]:
        """Give each of `rows[which]`, the partition's next records, its `turn_ms`.

        That is its own time or, for a straggler, one grace before the clock. Returns the
        clock after them all, and its reading after each. Dropped records do not move it.
        """
        stamps_ms, readings_ms = self.stamps_ms.copy(), np.empty(len(which), np.int64)
        ordered = np.append(np.sort(stamps_ms), END)
        now_ms = _advance(self.now_ms, (stamps_ms, ordered), rows, which, grace_ms, readings_ms)
        return Clock(now_ms, stamps_ms), readings_ms


def drop_future(rows: Array, timestamps_ms: Array, settings: JoinSettings) -> None:
    """Drop the records that are stamped too long after Kafka's own timestamp for them."""
    future = (rows["time_ms"] > timestamps_ms + settings.ahead_ms) & (timestamps_ms > 0)
    if future.any():
        rows["reason"][future & (rows["reason"] == Reason.NONE)] = Reason.FUTURE
        rows["time_ms"][future] = BEGINNING


def drop_late(rows: Array, settings: JoinSettings) -> None:
    """Drop the impressions that came more than `lateness`, and more than `grace`, behind their clock."""
    late = rows["turn_ms"] - rows["time_ms"] > max(settings.lateness_ms - settings.grace_ms, 0)
    rows["reason"][late & (rows["reason"] == Reason.NONE)] = Reason.LATE


@kernel
def _advance(
    now_ms: int, window: tuple[Array, Array], rows: Array, which: Array, grace_ms: int, readings_ms: Array
) -> int:
    stamps_ms, ordered = window
    for index in range(len(which)):
        row = rows[which[index]]
        if not row["reason"]:
            oldest, newest = stamps_ms[0], row["time_ms"]
            for place in range(STAMPS - 1):
                stamps_ms[place] = stamps_ms[place + 1]
            stamps_ms[STAMPS - 1] = newest
            # One pass with no branch takes the oldest stamp out of the sorted ones and puts the newest in.
            below = BEGINNING
            for place in range(STAMPS):
                kept = ordered[place] if ordered[place] < oldest else ordered[place + 1]
                ordered[place] = max(below, min(kept, newest))
                below = kept
            now_ms = max(now_ms, ordered[STAMPS // 2])
        row["turn_ms"] = max(row["time_ms"], now_ms - grace_ms)
        readings_ms[index] = now_ms
    return now_ms
