"""A topic as one side of the join: turns, idleness, back-pressure and the place to restart from."""

import math
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from ftrl_stream.config import JoinSettings
from ftrl_stream.events import BEGINNING, END, Array, Events, Reason
from ftrl_stream.join.clock import Clock, drop_late
from ftrl_stream.join.partitions import Partition, far_ahead
from ftrl_stream.join.progress import Flow, Reach
from ftrl_stream.join.trail import Position, Trail
from ftrl_stream.reading.feeder import Arrivals
from ftrl_stream.reading.intake import Intake
from ftrl_stream.reading.sources import Log, Scanned, ScanningSource, Source

# Takes a topic, a partition, an offset and a reason. Returns False when it wants no more for now.
Reject = Callable[[str, int, int, str], bool]

_SHORT_RUN_RECORDS = 500  # Runs of one partition that are shorter are first brought together.


class Reading(NamedTuple):
    """What to read, and how."""

    log: Log
    intake: Intake
    settings: JoinSettings
    final_ends: Mapping[int, int] | None = None  # for a topic that is no longer written
    reject: Reject | None = None
    # Opens something that stands in for reading and scanning the topic here.
    open_blocks: Callable[[Source], Source] | None = None
    until_ms: int = END  # past this, a partition is read only while it holds time back


class Stretch(NamedTuple):
    """Records that follow each other in one partition, and its clock's reading after each."""

    records: Events
    offsets: Array
    readings_ms: Array
    next_offset: int

    @classmethod
    def empty(cls, next_offset: int) -> "Stretch":
        return cls(Events.blank(), np.empty(0, np.int64), np.empty(0, np.int64), next_offset)


class TopicStream:
    """Clicks are read this way as it stands. `ImpressionStream` adds what only impressions need."""

    def __init__(self, reading: Reading, partitions: dict[int, Partition]) -> None:
        self._reading, self._partitions = reading, partitions
        direct = ScanningSource(reading.log.reader(), reading.intake, reading.settings)
        self._reader = reading.open_blocks(direct) if reading.open_blocks else direct
        self._reader.add({number: partition.next_offset for number, partition in partitions.items()})
        self._paused: set[int] = set()
        self._looked_s = -math.inf
        self._was_silent = False
        self._update_reach()

    @property
    def partitions(self) -> Iterable[Partition]:
        return self._partitions.values()

    @property
    def caught_up(self) -> bool:
        return all(partition.at_end for partition in self.partitions)

    def look(self, forget_ms: int) -> None:
        look = self._reading.log.look()
        if look.at_s == self._looked_s:
            return
        self._looked_s = look.at_s
        for number in look.ends.keys() - self._partitions.keys():
            self._add_partition(number)
        for number, partition in self._partitions.items():
            partition.look(look.ends.get(number, math.inf), look.at_s)
        self._forget(forget_ms)
        self._update_reach()

    def read(self, wait: bool) -> Arrivals | None:
        if self.reach.flow is Flow.ENDED:
            return None
        scanned = self._reader.read(wait)
        arrivals = self._take(scanned) if len(scanned.offsets) else None
        for number, offset in scanned.exhausted_at.items():
            if offset > (partition := self._partitions[number]).next_offset:
                self._advance(number, Stretch.empty(offset), partition.clock)
        if arrivals or scanned.exhausted_at:
            self._update_reach()
        return arrivals

    def scout(self) -> "TopicStream":
        intake = self._reading.intake
        reading = self._reading._replace(
            intake=Intake(intake.section, intake.stream), reject=None, until_ms=END
        )
        partitions = {number: copy(partition) for number, partition in self._partitions.items()}
        for partition in partitions.values():
            partition.batches = copy(partition.batches)
        return type(self)(reading, partitions)

    def counted_offsets(self) -> dict[tuple[str, int], int]:
        topic = self._reading.log.topic
        return {(topic, number): partition.counted_offset for number, partition in self._partitions.items()}

    def positions(self) -> dict[int, Position]:
        return {
            number: Position(partition.next_offset, partition.clock, partition.counted_offset)
            for number, partition in self._partitions.items()
        }

    def close(self) -> None:
        self._reader.close()

    def _take(self, scanned: Scanned) -> Arrivals:
        events, partitions, offsets, _ = scanned
        bounds = _run_bounds(partitions)
        if len(bounds) > 1 + len(self._partitions) + len(events) // _SHORT_RUN_RECORDS:
            order = partitions.argsort(kind="stable")
            events, partitions, offsets = events.take(order), partitions.take(order), offsets.take(order)
            bounds = _run_bounds(partitions)
        rows, fresh = events.rows, np.empty(len(events), bool)
        for run in starmap(slice, pairwise(bounds)):
            number = int(partitions[run.start])
            partition = self._partitions[number]
            fresh[run] = offsets[run] >= partition.counted_offset
            clock, readings_ms = partition.clock.assign_turns(rows[run], self._reading.settings.grace_ms)
            stretch = Stretch(events.take(run), offsets[run], readings_ms, int(offsets[run.stop - 1]) + 1)
            self._advance(number, stretch, clock)
        self._screen(rows)
        if self._reading.reject and rows["reason"].any():
            self._report(self._reading.reject, rows["reason"] * fresh, partitions, offsets)
        return Arrivals(events) if fresh.all() else Arrivals(events.take(fresh), events.take(~fresh))

    def _add_partition(self, number: int) -> None:
        self._partitions[number] = Partition(next_offset=0, clock=Clock(), counted_offset=0)
        self._reader.add({number: 0})

    def _advance(self, number: int, stretch: Stretch, clock: Clock) -> None:
        self._partitions[number].read(stretch.next_offset, clock, len(stretch.records))

    def _screen(self, rows: Array) -> None:
        if self._was_silent and not rows["reason"].all():
            # One partition's backlog may come before another's, so none of them is idle any longer.
            self._was_silent = False
            for partition in self.partitions:
                partition.wake()

    def _forget(self, forget_ms: int) -> None:
        """Clicks are read only once, so nothing is kept for reading them again."""

    def _report(self, reject: Reject, reasons: Array, partitions: Array, offsets: Array) -> None:
        topic = self._reading.log.topic
        for index in np.flatnonzero((reasons != Reason.NONE) & (reasons != Reason.FILTERED)):
            reason = Reason(reasons[index]).name.lower()
            if not reject(topic, int(partitions[index]), int(offsets[index]), reason):
                break

    def _holds_time_back(self, number: int) -> bool:
        partition, final_ends = self._partitions[number], self._reading.final_ends
        if final_ends is None:
            return not partition.is_idle(self._reading.settings.idle_ms)
        return partition.next_offset < final_ends.get(number, 0)

    def _update_reach(self) -> None:
        settings, final_ends = self._reading.settings, self._reading.final_ends
        clocks_ms = [
            each.clock.now_ms for number, each in self._partitions.items() if self._holds_time_back(number)
        ]
        if clocks_ms:
            self.reach = Reach(max(min(clocks_ms) - settings.grace_ms, BEGINNING), Flow.FLOWING)
        else:
            self.reach = Reach(END, Flow.SILENT if final_ends is None else Flow.ENDED)
            self._was_silent = True
        slowest_ms = min(clocks_ms, default=END)
        enough_ms = max(self._reading.until_ms, slowest_ms)
        beyond = {number for number, each in self._partitions.items() if each.clock.now_ms > enough_ms}
        self._pause(far_ahead(self._partitions, slowest_ms, self._paused) | beyond)

    def _pause(self, paused: set[int]) -> None:
        if paused - self._paused:
            self._reader.remove(paused - self._paused)
        if resumed := self._paused - paused:
            self._reader.add({number: self._partitions[number].next_offset for number in resumed})
        self._paused = paused


def _run_bounds(partitions: Array) -> list[int]:
    """Where the partition changes, and both ends."""
    return [0, *(np.flatnonzero(partitions[1:] != partitions[:-1]) + 1).tolist(), len(partitions)]


class ImpressionStream(TopicStream):
    """Impressions can be late, and the ones that the join holds are read again after a restart."""

    def __init__(self, reading: Reading, partitions: dict[int, Partition]) -> None:
        super().__init__(reading, partitions)
        self._trails = {number: self._trail(number) for number in partitions}

    def positions(self) -> dict[int, Position]:
        return {
            number: trail.position(self._partitions[number].counted_offset)
            for number, trail in self._trails.items()
        }

    def restore_early(self, positions: Mapping[int, Position]) -> Events:
        """Take back, and return, the impressions that a checkpoint held whole."""
        for number, position in positions.items():
            self._trails[number] = Trail(position, self._reading.settings.grace_ms)
        return Events.concatenate([trail.early for trail in self._trails.values()])

    def _trail(self, number: int) -> Trail:
        return Trail(super().positions()[number], self._reading.settings.grace_ms)

    def _add_partition(self, number: int) -> None:
        super()._add_partition(number)
        self._trails[number] = self._trail(number)

    def _advance(self, number: int, stretch: Stretch, clock: Clock) -> None:
        super()._advance(number, stretch, clock)
        self._trails[number].extend(stretch.next_offset, clock, stretch.records, stretch.readings_ms)

    def _screen(self, rows: Array) -> None:
        drop_late(rows, self._reading.settings)

    def _forget(self, forget_ms: int) -> None:
        for trail in self._trails.values():
            trail.forget(forget_ms)
