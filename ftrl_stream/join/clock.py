"""A partition's clock, and the turns that it gives the partition's records."""

import numpy as np
from msgspec import Struct, field

from ftrl_stream.config import JoinSettings
from ftrl_stream.events import BEGINNING, END, Array, Reason
from ftrl_stream.jit import inline, kernel

STAMPS = 15


class Clock(Struct, frozen=True):
    """The highest median that a partition's last 15 stamps have had. A few wrong stamps move nothing."""

    now_ms: int = BEGINNING
    stamps_ms: Array = field(default_factory=lambda: np.full(STAMPS, BEGINNING))

    @property
    def tip_ms(self) -> int:
        """The best guess at the partition's newest time. The median itself is seven records behind."""
        return max(self.now_ms, int(self.stamps_ms[-1]))

    def assign_turns(self, rows: Array, grace_ms: int) -> tuple["Clock", Array]:
        """Give each of `rows`, the partition's next records, its `turn_ms`.

        That is its own time or, for a straggler, one grace before the clock. Returns the
        clock after them all, and its reading after each. Dropped records do not move it.
        """
        ring_ms, readings_ms = self.stamps_ms.copy(), np.empty(len(rows), np.int64)
        now_ms, oldest = _advance(self.now_ms, ring_ms, rows, grace_ms, readings_ms)
        return Clock(now_ms, np.concatenate([ring_ms[oldest:], ring_ms[:oldest]])), readings_ms


def drop_future(rows: Array, timestamps_ms: Array, settings: JoinSettings) -> None:
    """Drop the records that are stamped too long after Kafka's own timestamp for them."""
    future = (rows["time_ms"] > timestamps_ms + settings.ahead_ms) & (timestamps_ms > 0)
    if future.any():
        rows["reason"][future & (rows["reason"] == Reason.NONE)] = Reason.FUTURE
        rows["time_ms"][future] = BEGINNING


def drop_late(rows: Array, settings: JoinSettings) -> None:
    """Drop the impressions that came more than `lateness`, and more than `grace`, behind their clock."""
    late = rows["turn_ms"] - rows["time_ms"] > max(settings.lateness_ms - settings.grace_ms, 0)
    if late.any():
        rows["reason"][late & (rows["reason"] == Reason.NONE)] = Reason.LATE


@inline
def _later(ring_ms: Array, now_ms: int) -> int:
    count = 0
    for place in range(STAMPS):
        count += ring_ms[place] > now_ms
    return count


@kernel
def _advance(now_ms: int, ring_ms: Array, rows: Array, grace_ms: int, readings_ms: Array) -> tuple[int, int]:
    """Returns the clock, and the place of the ring's oldest stamp."""
    oldest, later = 0, _later(ring_ms, now_ms)
    for index in range(len(rows)):
        row = rows[index]
        if not row["reason"]:
            later += (row["time_ms"] > now_ms) - (ring_ms[oldest] > now_ms)
            ring_ms[oldest] = row["time_ms"]
            oldest = oldest + 1 if oldest + 1 < STAMPS else 0
            # The median is past the clock only when most stamps are, and is then the earliest of those.
            while later > STAMPS // 2:
                next_ms = END
                for place in range(STAMPS):
                    next_ms = min(next_ms, ring_ms[place] if ring_ms[place] > now_ms else END)
                now_ms, later = next_ms, _later(ring_ms, next_ms)
        row["turn_ms"] = max(row["time_ms"], now_ms - grace_ms)
        readings_ms[index] = now_ms
    return now_ms, oldest
