"""Where to read an impression partition again from after a restart."""

from collections import deque

from msgspec import Struct

from ftrl_stream.columns import Columns, restore_events, store_events
from ftrl_stream.config import JoinSettings
from ftrl_stream.events import BEGINNING, Events, Reason
from ftrl_stream.eventtime.clock import Clock
from ftrl_stream.eventtime.partitions import Stretch

_MARKS_PER_LATENESS = 16


class Position(Struct):
    """A partition in a checkpoint."""

    offset: int  # where to read from
    clock: Clock  # as it stood there
    unlearned_offset: int  # the records before this one are only read again to know duplicates
    counted_offset: int  # the records before this one are in the books
    usual_rate: float = 0.0
    early: Columns | None = None  # impressions before `offset` that still matter

    @classmethod
    def at(cls, offset: int, time_ms: int = BEGINNING) -> "Position":
        return cls(offset, Clock(time_ms), offset, offset)


def lead_ms(settings: JoinSettings) -> int:
    """How long before a time its duplicates and its clicks may lie in their partitions."""
    return settings.allowed_lateness_ms * 65 // 64 + settings.grace_ms + _early_allowance_ms(settings)


def _early_allowance_ms(settings: JoinSettings) -> int:
    """An impression that is stamped further than this ahead of its partition's time is early."""
    return max(30_000, settings.grace_ms)


class _Mark(Struct):
    offset: int
    clock: Clock
    latest_ms: int  # the latest turn before the mark, but for the early impressions that are kept
    early: list[Events]  # between the mark before and this one


class RewindIndex:
    """Marks along a partition. A restart reads from the last mark before all that still matters.

    The few impressions that were stamped far ahead are kept whole instead, or else one device with a wrong
    time would make every restart read an hour again. Those that find no room do hold the mark back.
    """

    def __init__(self, position: Position, settings: JoinSettings) -> None:
        early = [restore_events(position.early)] if position.early else []
        self._marks = deque([_Mark(position.offset, position.clock, BEGINNING, early)])
        self._settings, self._unlearned_offset = settings, position.unlearned_offset
        self._early_bytes = sum(part.size_bytes for part in early)

    @property
    def early(self) -> Events:
        return Events.concatenate(self._marks[0].early)

    def extend(self, stretch: Stretch, clock: Clock, room_bytes: int) -> None:
        """`clock` stands at the end of `stretch`. Early impressions may take up to `room_bytes` in all."""
        marks, rows, time_ms = self._marks, stretch.records.rows, max(clock.now_ms, clock.median_ms)
        early_from_ms, early = time_ms + _early_allowance_ms(self._settings), []
        is_valid = rows["reason"] == Reason.NONE
        latest_ms = int(rows["turn_ms"].max(where=is_valid, initial=BEGINNING))
        if latest_ms > early_from_ms:
            is_early = rows["turn_ms"] > early_from_ms
            found = stretch.records.take(is_early & is_valid)
            if self._early_bytes + found.own_bytes <= room_bytes:
                early = [Events.concatenate([found])] if len(found) else []
                self._early_bytes += sum(part.size_bytes for part in early)
                latest_ms = int(rows["turn_ms"].max(where=is_valid & ~is_early, initial=BEGINNING))
            elif time_ms > BEGINNING:
                # A stamp from next year would otherwise hold the mark back until retention took it.
                latest_ms = min(latest_ms, time_ms + max(self._settings.ahead_ms, lead_ms(self._settings)))
        latest_ms = max(latest_ms, marks[-1].latest_ms)
        spacing_ms = max(self._settings.allowed_lateness_ms // _MARKS_PER_LATENESS, 1000)
        if len(marks) > 1 and latest_ms < marks[-2].latest_ms + spacing_ms:
            early = marks.pop().early + early
        marks.append(_Mark(stretch.next_offset, clock, latest_ms, early))

    def forget(self, before_ms: int) -> None:
        marks = self._marks
        while len(marks) > 1 and marks[1].latest_ms < before_ms:
            passed = marks.popleft()
            marks[0].early[:0] = passed.early
        if marks[0].early:
            early = self.early
            kept = Events.concatenate([early.take(early.rows["turn_ms"] >= before_ms)])
            self._early_bytes += kept.size_bytes - sum(part.size_bytes for part in marks[0].early)
            marks[0].early = [kept] if len(kept) else []

    def position(self, frontier_ms: int, counted_offset: int, usual_rate: float) -> Position:
        first = self._marks[0]
        learned = [first.offset, *(mark.offset for mark in self._marks if mark.latest_ms < frontier_ms)]
        early = store_events(self.early) if first.early else None
        unlearned_offset = max(*learned, self._unlearned_offset)
        return Position(first.offset, first.clock, unlearned_offset, counted_offset, usual_rate, early)
