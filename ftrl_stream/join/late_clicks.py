"""The share of clicks that come after the window, measured on a sample of impressions.

A click counts as late only if its impression is remembered, so orphans never do. Only turns before
the frontier are looked at, and every step gives the same sample however often it is taken.
"""

import numpy as np
from msgspec import Struct

from ftrl_stream.config import JoinSettings
from ftrl_stream.events import END, Array
from ftrl_stream.jit import kernel
from ftrl_stream.join.clicks import ClickTable
from ftrl_stream.join.columns import Columns, from_columns, to_columns
from ftrl_stream.join.id_table import Buckets, find, look_ahead

# A horizon is cut into slabs of time, and each keeps the impressions with the lowest lots.
SLABS = 8
SLAB_IMPRESSIONS = 2**16
# Past the horizon only clicked impressions are kept, and only the newest.
PAST_CLICKS = 20_000
# One click moves the share by no more than one in this many.
FEWEST_POSITIVES = 200

_UNSETTLED_RECORDS = 2**18

_SAMPLED = np.dtype(
    [
        ("id_hash", np.uint64),
        ("time_ms", np.int64),
        ("delay_ms", np.int64),  # 0 for a positive; else that of its first late click, or END
        ("lot", np.uint64),
    ]
)


class LateState(Struct):
    window_ms: int
    sample: Columns
    share: float | None


class LateClicks:
    """`share` is as of the last `settle`, and None until there are enough positives to tell."""

    def __init__(self, settings: JoinSettings, state: LateState | None = None) -> None:
        self._settings = settings
        self._parts = [np.empty(0, _SAMPLED)]
        self._clicks = ClickTable(settings)
        self._unsettled = 0
        self.share: float | None = None
        # Under another window, the sample's labels say nothing of what this one misses.
        if state and settings.horizon_ms and state.window_ms == settings.window_ms:
            self._parts, self.share = [from_columns(state.sample, _SAMPLED)], state.share

    @property
    def is_full(self) -> bool:
        """Whether it is time to `settle`, which frees memory."""
        return self._unsettled >= _UNSETTLED_RECORDS

    def add_examples(self, rows: Array) -> None:
        part = np.empty(len(rows), _SAMPLED)
        part["id_hash"], part["time_ms"] = rows["id_hash"], rows["time_ms"]
        part["delay_ms"] = np.where(rows["label"], 0, END)
        # The coin's own order decides which negatives are learned. With the time, one ID draws many lots.
        part["lot"] = (rows["coin"] + rows["time_ms"].astype(np.uint32)) * np.uint32(0x9E3779B1)
        self._parts.append(part)
        self._unsettled += len(rows)

    def add_clicks(self, clicks: Array, before_ms: int) -> None:
        """Take the clicks whose turn is before `before_ms`. Taking one twice changes nothing."""
        passed = clicks.compress(clicks["turn_ms"] < before_ms)
        self._clicks.add(passed, passed["counted"])
        self._unsettled += len(passed)

    def settle(self, frontier_ms: int) -> None:
        """All examples and clicks before `frontier_ms` must have been added, and none after it."""
        settings = self._settings
        # NumPy copies records field by field, and plain numbers many times faster.
        sample = np.concatenate([part.view(np.uint64) for part in self._parts]).view(_SAMPLED)
        slab_ms = max(settings.horizon_ms // SLABS, 1)
        slabs = sample["time_ms"] // slab_ms
        reach_ms = (settings.grace_ms, settings.window_ms, settings.horizon_ms)
        _match(self._clicks.latest, self._clicks.clicks, sample, reach_ms)
        # A slab is past when no click and no straggler can change it any more.
        past = slabs < (frontier_ms - max(settings.horizon_ms, settings.lateness_ms)) // slab_ms
        kept = _drawn(slabs, sample["lot"]) & (~past | (sample["delay_ms"] < END))
        _keep_lowest(kept, np.flatnonzero(kept & past), -sample["time_ms"], PAST_CLICKS)
        self._parts, self._clicks, self._unsettled = [sample.compress(kept)], ClickTable(settings), 0
        self.share = _late_share(self._parts[0], frontier_ms)

    def state(self) -> LateState:
        """Take it right after `settle`."""
        return LateState(self._settings.window_ms, to_columns(self._parts[0]), self.share)


def _drawn(slabs: Array, lots: Array) -> Array:
    drawn = np.ones(len(slabs), bool)
    numbers, counts = np.unique(slabs, return_counts=True)
    for number in numbers[counts > SLAB_IMPRESSIONS]:
        _keep_lowest(drawn, np.flatnonzero(slabs == number), lots, SLAB_IMPRESSIONS)
    return drawn


def _keep_lowest(kept: Array, among: Array, keys: Array, count: int) -> None:
    """Ties all stay, so that the order of arrival decides nothing."""
    if len(among) > count:
        keys = keys[among]
        kept[among] = keys <= np.partition(keys, count - 1)[count - 1]


def _late_share(sample: Array, frontier_ms: int) -> float | None:
    """Each late click is set against the positives that are old enough to have had one as late.

    Set against all positives, late clicks would look too few at the start and while traffic grows.
    """
    clicked = sample.compress(sample["delay_ms"] < END)
    late = clicked["delay_ms"] > 0
    positives_ms = np.sort(clicked["time_ms"][~late])
    if len(positives_ms) < FEWEST_POSITIVES:
        return None
    old_enough = positives_ms.searchsorted(frontier_ms - np.sort(clicked["delay_ms"][late]))
    per_positive = float((1 / np.maximum(old_enough, FEWEST_POSITIVES)).sum())
    return per_positive / (1 + per_positive)


@kernel
def _match(latest: Buckets, clicks: Array, sample: Array, reach_ms: tuple[int, int, int]) -> None:
    grace_ms, window_ms, horizon_ms = reach_ms
    for index in range(len(sample)):
        row = sample[index]
        look_ahead(latest, sample, index)
        link = find(latest, row["id_hash"])
        while link >= 0:
            click = clicks[link]
            delay_ms = click["turn_ms"] - row["time_ms"]
            if window_ms < delay_ms <= horizon_ms and row["time_ms"] - grace_ms <= click["time_ms"]:
                row["delay_ms"] = min(row["delay_ms"], delay_ms)
            link = click["earlier"]
