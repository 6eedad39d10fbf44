"""The clicks of one window, by ID."""

import numpy as np

from ftrl_stream.config import JoinSettings
from ftrl_stream.events import Array
from ftrl_stream.jit import kernel
from ftrl_stream.join.id_table import Buckets, IdTable, find, look_ahead, store

CLICK = np.dtype(
    [
        ("id_hash", np.uint64),
        ("time_ms", np.int64),
        ("turn_ms", np.int64),
        ("earlier", np.int32),  # the click before it with the same ID, or -1
        ("counted", np.bool_),  # whether the books know its fate
    ],
    align=True,
)

# The upper bounds of the delays' buckets: from a quarter of a second to a day and a half.
DELAY_BOUNDS_MS = tuple(250 * 2**doublings for doublings in range(20))


class ClickDelays:
    """How long after its impression each matched click came. No checkpoint holds this."""

    def __init__(self) -> None:
        # One count for each bound, and one for longer delays. A click before its impression has delay 0.
        self.counts = np.zeros(len(DELAY_BOUNDS_MS) + 1, np.int64)
        self.sum_ms = 0


class ClickTable:
    def __init__(self, settings: JoinSettings) -> None:
        self.delays = ClickDelays()
        self._settings = settings
        self._clicks = np.empty(0, CLICK)
        self._count = 0
        self._latest = IdTable()

    def __len__(self) -> int:
        return self._count

    @property
    def clicks(self) -> Array:
        return self._clicks[: self._count]

    @property
    def latest(self) -> Buckets:
        """Leads to each ID's last click."""
        return self._latest.buckets

    def add(self, rows: Array, counted: Array) -> None:
        start, end = self._count, self._count + len(rows)
        if end > len(self._clicks):
            self._clicks, known = np.empty(end + end // 2, CLICK), self.clicks
            self._clicks[:start] = known
        added = self._clicks[start:end]
        for column in ("id_hash", "time_ms", "turn_ms"):
            added[column] = rows[column]
        added["counted"] = counted
        self._link(start, end)

    def label(self, rows: Array) -> int:
        """Label the impressions that are not dropped. Returns how many clicks matched for the first time."""
        reach_ms = (self._settings.grace_ms, self._settings.window_ms)
        matched, sum_ms = _label(self.latest, self._clicks, rows, reach_ms, self.delays.counts)
        self.delays.sum_ms += sum_ms
        return matched

    def expire(self, before_ms: int) -> int:
        """Forget the clicks whose turn is before `before_ms`. Returns how many of them never matched."""
        old = self.clicks["turn_ms"] < before_ms
        unmatched = int(np.count_nonzero(old & ~self.clicks["counted"]))
        if old.any():
            self._clicks, self._latest = self.clicks.compress(~old), IdTable()
            self._link(0, len(self._clicks))
        return unmatched

    def _link(self, start: int, end: int) -> None:
        self._latest.reserve(end)
        _link(self.latest, self._clicks[:end], start)
        self._count = end


@kernel
def _link(latest: Buckets, clicks: Array, start: int) -> None:
    for index in range(start, len(clicks)):
        look_ahead(latest, clicks, index)
        clicks[index]["earlier"] = max(find(latest, clicks[index]["id_hash"]), -1)
        store(latest, clicks[index]["id_hash"], index)


@kernel
def _label(
    latest: Buckets, clicks: Array, rows: Array, reach_ms: tuple[int, int], delay_counts: Array
) -> tuple[int, int]:
    grace_ms, window_ms = reach_ms
    matched = delay_sum_ms = 0
    for index in range(len(rows)):
        row = rows[index]
        look_ahead(latest, rows, index)
        link = find(latest, row["id_hash"])
        while link >= 0 and not row["reason"]:
            click = clicks[link]
            # A click's turn is past the window if its stamp is, or if its partition's clock was by a grace.
            if (
                row["time_ms"] - grace_ms <= click["time_ms"]
                and click["turn_ms"] <= row["time_ms"] + window_ms
            ):
                row["label"] = 1
                if not click["counted"]:
                    click["counted"] = True
                    matched += 1
                    delay_ms, bucket = max(click["time_ms"] - row["time_ms"], 0), 0
                    while bucket < len(DELAY_BOUNDS_MS) and delay_ms > DELAY_BOUNDS_MS[bucket]:
                        bucket += 1
                    delay_counts[bucket] += 1
                    delay_sum_ms += delay_ms
            link = click["earlier"]
    return matched, delay_sum_ms
