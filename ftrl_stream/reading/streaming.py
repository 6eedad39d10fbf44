"""Files as one side of the join, in the hope that they are nearly in order, as logs tend to be.

That spares the memory and the disk that sorting them would take. The hope is checked with every batch.
"""

from collections import deque
from collections.abc import Generator, Iterable
from typing import NamedTuple

from ftrl_stream.events import BEGINNING, END, Events, Reason
from ftrl_stream.join.partitions import Partition
from ftrl_stream.join.progress import Flow, Reach
from ftrl_stream.reading.feeder import Arrivals
from ftrl_stream.reading.shelf import MEMORY_BYTES

_AHEAD_BYTES = 16 * 2**20
_BATCH_ROWS = 4096  # at the least, or many small files would each cost a pass over all that is ahead


class NeedsSorting(Exception):
    """All that the stream has given is void. The files must be read again, and sorted."""


class _Batch(NamedTuple):
    events: Events
    first_ms: int  # the least and the greatest turn of its valid rows
    last_ms: int


class _Scanning:
    """Hands each batch to the reader, and to its scout if it has one."""

    def __init__(self, scans: Generator[Events]) -> None:
        self.scans = scans
        self.queues: list[deque[_Batch]] = []
        self.promised_ms = BEGINNING  # no batch that is yet to be scanned may start before this

    def advance(self) -> bool:
        """Blocks to scan a batch. Returns False at the end."""
        parts, rows = [], 0
        while rows < _BATCH_ROWS and (part := next(self.scans, None)) is not None:
            parts.append(part)
            rows += len(part)
        if not parts:
            return False
        events = parts[0] if len(parts) == 1 else Events.concatenate(parts)
        turns_ms = events.rows["turn_ms"][events.rows["reason"] == Reason.NONE]
        batch = _Batch(events, int(turns_ms.min(initial=END)), int(turns_ms.max(initial=BEGINNING)))
        if batch.first_ms < self.promised_ms or max(map(_size_bytes, self.queues)) > MEMORY_BYTES:
            raise NeedsSorting
        for queue in self.queues:
            queue.append(batch)
        return True


def _size_bytes(batches: Iterable[_Batch]) -> int:
    return sum(batch.events.size_bytes for batch in batches)


class OrderlyStream:
    """Serves batches in file order. Raises `NeedsSorting` for one that lies too far behind the others."""

    partitions: Iterable[Partition] = ()

    def __init__(self, scanning: _Scanning, ahead: Iterable[_Batch], reach: Reach) -> None:
        self._scanning, self._ahead, self.reach = scanning, deque(ahead), reach
        scanning.queues.append(self._ahead)
        self._look_ahead()

    @classmethod
    def of(cls, scans: Generator[Events]) -> "OrderlyStream":
        return cls(_Scanning(scans), (), Reach(BEGINNING, Flow.FLOWING))

    @property
    def caught_up(self) -> bool:
        return not self._ahead

    def look(self, forget_ms: int) -> None:
        """Files do not change."""

    def read(self, wait: bool) -> Arrivals | None:
        if self.caught_up:
            return None
        batch = self._ahead.popleft()
        # Batches that went on overlapping would pile up in the join.
        self._promise(batch.last_ms)
        self._look_ahead()
        return Arrivals(batch.events)

    def scout(self) -> "OrderlyStream":
        return OrderlyStream(self._scanning, self._ahead, self.reach)

    def check_rest(self) -> None:
        """Scan to the end, to see that nothing was passed over. Blocks. Nothing can be read afterwards."""
        while self._scanning.advance():
            for queue in self._scanning.queues:
                queue.clear()

    def close(self) -> None:
        scanning = self._scanning
        scanning.queues = [queue for queue in scanning.queues if queue is not self._ahead]
        if not scanning.queues:
            scanning.scans.close()

    def _look_ahead(self) -> None:
        while _size_bytes(self._ahead) < _AHEAD_BYTES and self._scanning.advance():
            pass
        if not self._ahead:
            self.reach = Reach(END, Flow.ENDED)
        elif (first_ms := min(batch.first_ms for batch in self._ahead)) < END:
            self.reach = Reach(first_ms, Flow.FLOWING)
            self._promise(first_ms)

    def _promise(self, time_ms: int) -> None:
        self._scanning.promised_ms = max(self._scanning.promised_ms, time_ms)
