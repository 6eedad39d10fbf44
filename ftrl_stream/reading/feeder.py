"""Decides which stream to read next, so that the join holds as little as it can.

Clicks are read a window ahead, and impressions only as far as the clicks have closed windows.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from ftrl_stream.config.units import now_ms
from ftrl_stream.events import BEGINNING, END, Events, Reason
from ftrl_stream.join.census import Census
from ftrl_stream.join.core import Join
from ftrl_stream.join.gaps import Verdict
from ftrl_stream.join.partitions import Partition, paced_ms
from ftrl_stream.join.progress import Flow, Progress, Reach

# A stream is read before it is needed while the join holds fewer of its records than this.
SPARE_RECORDS = 20_000


class Arrivals(NamedTuple):
    fresh: Events
    again: Events | None = None  # read before a restart, and in the books already


class Stream(Protocol):
    """One side of the join. Its records come with their turns."""

    @property
    def reach(self) -> Reach: ...

    @property
    def caught_up(self) -> bool:
        """Whether all that is known to be there has been read."""

    @property
    def partitions(self) -> Iterable[Partition]: ...

    def look(self, forget_ms: int) -> None:
        """Take note of the world outside, and let go of what lies before `forget_ms`."""

    def read(self, wait: bool) -> Arrivals | None: ...

    def scout(self) -> "Stream":
        """A second reader that goes on from here, for counting alone."""

    def close(self) -> None: ...


class _Scout:
    """Counts impressions ahead of their reader, without holding them."""

    def __init__(self, stream: Stream, census: Census) -> None:
        self.stream, self.census = stream, census

    def is_overtaken_by(self, reader: Stream) -> bool:
        return reader.reach.flow is not Flow.FLOWING or reader.reach.until_ms > self.stream.reach.until_ms

    def read(self, needed_ms: int) -> bool:
        if arrivals := self.stream.read(wait=True):
            rows = arrivals.fresh.rows
            self.census = self.census.since(needed_ms).plus(rows["turn_ms"][rows["reason"] == Reason.NONE])
        return arrivals is not None


class Feeder:
    def __init__(self, join: Join, impressions: Stream, clicks: Stream, spare: int = SPARE_RECORDS) -> None:
        self.join, self.impressions, self.clicks = join, impressions, clicks
        self.awaits_backlog = True  # whether silent clicks are waited for in an outage, however long it lasts
        self.wall_ms: Callable[[], int] = now_ms
        self._spare = spare
        self._scout: _Scout | None = None
        self._decided: Progress | None = None
        self._has_read = False

    def step(self) -> list[Events]:
        """Read a batch, and return the examples that are due. Blocks briefly if there is nothing to read."""
        for stream in self._streams():
            stream.look(self.join.forget_ms)
        self._read()
        if self._scout and self._scout.is_overtaken_by(self.impressions):
            self._scout.stream.close()
            self._scout = None
        progress, census = self._progress(), (self._scout or self.join).census
        # An idle trainer comes by here many times a second, with nothing new to decide.
        if progress == self._decided and not self._has_read:
            return []
        self._decided, self._has_read = progress, False
        return self.join.release(progress, census)

    def close(self) -> None:
        for stream in self._streams():
            stream.close()

    def _streams(self) -> list[Stream]:
        return [self.impressions, self.clicks, *([self._scout.stream] if self._scout else [])]

    def _read(self) -> None:
        join, obstacle = self.join, self.join.review.next
        clicks_silent = self.clicks.reach.flow is Flow.SILENT
        if self._impressions_hold_time_back():
            self._read_impressions(wait=True)
            if self.impressions.caught_up and len(join.click_table) < self._spare:
                self._read_clicks(wait=False)
        elif obstacle is Verdict.NEEDS_COUNTS or (clicks_silent and obstacle is not Verdict.OUTAGE):
            self._count_impressions()
            if clicks_silent:
                self._read_clicks(wait=False)
        else:
            self._read_clicks(wait=True)
            if self.clicks.caught_up and len(join.pending) < self._spare:
                self._read_impressions(wait=False)

    def _impressions_hold_time_back(self) -> bool:
        until_ms, flow = self.impressions.reach
        if flow is Flow.SILENT:
            # Clicks are left in their topic until there are impressions for them, or an end to reach.
            until_ms = self.join.span.until_ms if self.join.span.is_bounded else self.join.newest_ms + 1
        return flow is not Flow.ENDED and until_ms <= self.join.labels_until_ms

    def _read_impressions(self, wait: bool) -> None:
        if arrivals := self.impressions.read(wait):
            self._has_read = True
            if arrivals.again:
                self.join.recall(arrivals.again)
            self.join.add_impressions(arrivals.fresh)

    def _read_clicks(self, wait: bool) -> None:
        if arrivals := self.clicks.read(wait):
            self._has_read = True
            self.join.add_clicks(arrivals.fresh)

    def _count_impressions(self) -> None:
        if self._scout is None and self._holds_enough() and not self.impressions.caught_up:
            self._scout = _Scout(self.impressions.scout(), self.join.census)
        if self._scout:
            self._has_read |= self._scout.read(self.join.gaps.span_start_ms)
        else:
            self._read_impressions(wait=True)

    def _holds_enough(self) -> bool:
        """The join must hold one grace in any case, and a scout would read all of that a second time."""
        pending, settings = self.join.pending, self.join.settings
        is_far = self.impressions.reach.until_ms >= pending.oldest_ms + settings.grace_ms // 2
        return len(pending) >= settings.max_held // 2 or (len(pending) >= self._spare and is_far)

    def _progress(self) -> Progress:
        ahead = self._scout.stream if self._scout else self.impressions
        clicks, counted = self.clicks.reach, ahead.reach
        if clicks.flow is Flow.SILENT and not self.awaits_backlog and self._clicks_are_out():
            clicks = Reach(END, Flow.ENDED)
        elif clicks.flow is Flow.SILENT:
            # Idle clicks follow the head of the impressions or, if those are idle too, the wall clock.
            followed_ms = counted.until_ms
            if counted.flow is not Flow.FLOWING:
                partitions = [*ahead.partitions, *self.clicks.partitions]
                followed_ms = paced_ms(partitions, self.wall_ms()) - self.join.settings.grace_ms
            newest_ms = max(partition.clock.now_ms for partition in self.clicks.partitions)
            clicks = Reach(max(followed_ms, newest_ms - self.join.settings.grace_ms), Flow.SILENT)
        return Progress(self.impressions.reach, clicks, counted, ahead.caught_up)

    def _clicks_are_out(self) -> bool:
        never_came = all(partition.clock.tip_ms == BEGINNING for partition in self.clicks.partitions)
        return never_came or self.join.review.next is Verdict.OUTAGE
