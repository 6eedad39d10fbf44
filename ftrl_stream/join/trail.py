"""Where to read an impression partition again from after a restart."""

from collections import deque

from msgspec import Struct

from ftrl_stream.config import JoinSettings
from ftrl_stream.events import Array, Events, Reason
from ftrl_stream.join.clock import Clock
from ftrl_stream.join.columns import Columns, restore_events, store_events


class Position(Struct):
    """A partition in a checkpoint."""

    offset: int  # where to read from
    clock: Clock  # as it stood there
    counted_offset: int  # the records before this one are in the books
    early: Columns | None = None  # impressions before `offset` that still matter

    @classmethod
    def at(cls, offset: int) -> "Position":
        return cls(offset, Clock(), offset)


def lead_ms(settings: JoinSettings) -> int:
    """How long before a time its duplicates and its clicks may lie in their partitions."""
    return settings.lateness_ms + settings.grace_ms + early_allowance_ms(settings.grace_ms)


def early_allowance_ms(grace_ms: int) -> int:
    """An impression that is stamped further than this ahead of its partition's clock is early."""
    return max(30_000, grace_ms)


class _Mark(Struct):
    offset: int
    clock: Clock
    early: list[Events]  # between the mark before and this one


class Trail:
    """Marks along a partition, about a second of its clock apart.

    A restart reads from the last mark whose clock is safely before all that still matters. The few
    impressions that were stamped far ahead of that clock are kept whole instead, or else one
    device with a wrong time would make every restart read an hour again.
    """

    def __init__(self, position: Position, grace_ms: int) -> None:
        early = [restore_events(position.early)] if position.early else []
        self._marks = deque([_Mark(position.offset, position.clock, early)])
        self._early_ms = early_allowance_ms(grace_ms)

    @property
    def early(self) -> Events:
        return Events.concatenate(self._marks[0].early)

    def extend(self, offset: int, clock: Clock, records: Events, readings_ms: Array) -> None:
        """`records` and the clock's readings after them lead up to `offset`."""
        rows = records.rows
        if (is_early := rows["turn_ms"] > readings_ms + self._early_ms).any():
            is_early &= rows["reason"] == Reason.NONE
        early = [Events.concatenate([records.take(is_early)])] if is_early.any() else []
        if len(self._marks) > 1 and clock.now_ms < self._marks[-2].clock.now_ms + 1000:
            early = self._marks.pop().early + early
        self._marks.append(_Mark(offset, clock, early))

    def forget(self, before_ms: int) -> None:
        while len(self._marks) > 1 and self._marks[1].clock.now_ms + self._early_ms < before_ms:
            passed = self._marks.popleft()
            self._marks[0].early[:0] = passed.early
        if self._marks[0].early:
            early = self.early
            kept = early.take(early.rows["turn_ms"] >= before_ms)
            self._marks[0].early = [kept] if len(kept) else []

    def position(self, counted_offset: int) -> Position:
        mark = self._marks[0]
        return Position(
            mark.offset, mark.clock, counted_offset, store_events(self.early) if mark.early else None
        )
