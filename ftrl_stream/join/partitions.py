"""How far each partition of a topic has come, and which are idle. The wall clock's times are passed in."""

import math
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from ftrl_stream.events import BEGINNING
from ftrl_stream.join.clock import Clock

_HELD_RECORDS = 400_000
_HELD_RECORDS_OF_ONE = 20_000


@dataclass
class Partition:
    next_offset: int
    clock: Clock
    counted_offset: int
    end_offset: float = math.inf  # the true end at the last look; unknown while the broker does not answer
    looked_s: float = -math.inf
    unchanged_since_s: float = math.inf  # since when the end has been where it is
    calm_since_s: float = math.inf  # since when we have kept up with it, and the clock has not moved
    tip_since_s: float = math.inf  # since when the clock's tip has not risen
    batches: deque[tuple[int, int]] = field(default_factory=deque)  # the clock after each, and its size

    @property
    def at_end(self) -> bool:
        """Not so behind an open transaction, which lies before the true end and cannot be read."""
        return self.next_offset >= self.end_offset

    def is_idle(self, idle_ms: int) -> bool:
        return (
            self.at_end and self.looked_s - min(self.unchanged_since_s, self.calm_since_s) >= idle_ms / 1000
        )

    def read(self, next_offset: int, clock: Clock, count: int) -> None:
        if clock.now_ms > self.clock.now_ms:
            self.calm_since_s = math.inf
        if clock.tip_ms > self.clock.tip_ms:
            self.tip_since_s = math.inf
        if next_offset > self.end_offset:
            self.unchanged_since_s = math.inf
        self.next_offset, self.clock = next_offset, clock
        self.counted_offset = max(self.counted_offset, next_offset)
        if count:
            self.batches.append((clock.now_ms, count))

    def look(self, end_offset: float, now_s: float) -> None:
        self.calm_since_s = min(self.calm_since_s, now_s) if self.at_end else math.inf
        self.unchanged_since_s = (
            min(self.unchanged_since_s, now_s) if end_offset == self.end_offset else now_s
        )
        self.tip_since_s = min(self.tip_since_s, now_s)
        self.end_offset, self.looked_s = end_offset, now_s

    def wake(self) -> None:
        self.unchanged_since_s = self.calm_since_s = math.inf


def far_ahead(partitions: dict[int, Partition], slowest_ms: int, paused: Collection[int]) -> set[int]:
    """The partitions that have run so far ahead of the slowest clock that reading them should wait."""
    limit = max(_HELD_RECORDS // len(partitions), _HELD_RECORDS_OF_ONE)
    ahead = set()
    for number, partition in partitions.items():
        # This also leaves the slowest partition with nothing, so that it is never paused.
        while partition.batches and partition.batches[0][0] <= slowest_ms:
            partition.batches.popleft()
        held = sum(count for _, count in partition.batches)
        if held > (limit // 2 if number in paused else limit):
            ahead.add(number)
    return ahead


def paced_ms(partitions: Iterable[Partition], wall_ms: int) -> int:
    """The time when all is idle: the newest stamp, moved on by the wall clock since it came.

    Only a partition's clock can take it past `wall_ms`. If one stamp from a fast device could, all
    impressions up to that stamp would be learned as they come, with no window and so as negatives.
    """
    stamped = [partition for partition in partitions if partition.clock.tip_ms > BEGINNING]
    if not stamped:
        return BEGINNING
    waited_ms = int(1000 * max(min(partition.looked_s - partition.tip_since_s for partition in stamped), 0))
    by_tips_ms = max(partition.clock.tip_ms for partition in stamped) + waited_ms
    clock_ms = max(partition.clock.now_ms for partition in stamped)
    return by_tips_ms if clock_ms == BEGINNING else min(by_tips_ms, max(clock_ms + waited_ms, wall_ms))
