"""Reads a bounded stretch of a topic."""

import math
import time
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ftrl_stream.config import StreamSettings
from ftrl_stream.errors import FtrlError
from ftrl_stream.events import BEGINNING, END, Array, Messages, Reason
from ftrl_stream.eventtime.clock import STAMPS
from ftrl_stream.features.scanner import Scanner
from ftrl_stream.kafka.reader import Records
from ftrl_stream.reading.sources import Log

_FIRST_RECORD_S = 30
_READ_S = 2.5
_BATCH_RECORDS = 5000
_READ_BYTES = 96 * 2**20


class Sample(NamedTuple):
    messages: Messages
    partitions: Array
    cut_before: set[int]  # the partitions that hold earlier records too
    cut_after: set[int]

    def rows(self, stream: StreamSettings) -> Array:
        """Those that pass `where`. One without an ID has the hash 0, and one without a time `BEGINNING`."""
        rows = Scanner(None, stream, needs_id_and_time=False).scan(self.messages).rows
        return rows.compress(rows["reason"] == Reason.NONE)

    def first(self, count: int) -> "Sample":
        return self._replace(messages=self.messages.take(slice(count)))

    def span_ms(self, rows: Array) -> tuple[int, int]:
        """Between which times the sample holds all that the topic does."""
        timed = rows.compress(rows["time_ms"] > BEGINNING)
        partitions = self.partitions[timed["message"]]

        def medians_ms(numbers: set[int], part: slice) -> list[int]:
            stamps_ms = (timed["time_ms"][partitions == number][part] for number in numbers)
            return [int(np.median(stamps)) for stamps in stamps_ms if len(stamps)]

        firsts_ms = medians_ms(self.cut_before, slice(STAMPS))
        lasts_ms = medians_ms(self.cut_after, slice(-STAMPS, None))
        return max(firsts_ms, default=BEGINNING), min(lasts_ms, default=END)


class Sampler:
    """Partitions give records in proportion to their size, so that all cover about the same time."""

    def __init__(self, topic: Log) -> None:
        self.topic = topic
        self._starts, self._ends = topic.starts(), topic.readable_ends()
        self.records = sum(self._ends.values()) - sum(self._starts.values())

    def read(self, most: int, firsts: dict[int, int] | None = None) -> Sample:
        """The newest records, or those from `firsts` on if that is earlier. Raises `FtrlError`.

        Blocks for up to 30 s for the first record, and 2.5 s from then on.
        """
        newest = {
            number: self._ends[number] - size for number, size in self._shares(self._starts, most).items()
        }
        firsts = {number: min(offset, (firsts or newest)[number]) for number, offset in newest.items()}
        stops = {number: firsts[number] + size for number, size in self._shares(firsts, most).items()}
        batches, unfinished = self._fetch(firsts, stops)
        return Sample(
            Messages.concatenate([batch.messages for batch in batches]),
            np.concatenate([batch.partitions for batch in batches]),
            {number for number, first in firsts.items() if first > self._starts[number]},
            {number for number, stop in stops.items() if stop < self._ends[number]} | unfinished,
        )

    def _shares(self, firsts: dict[int, int], most: int) -> dict[int, int]:
        sizes = {number: end - firsts[number] for number, end in self._ends.items()}
        share = min(most / max(sum(sizes.values()), 1), 1)
        return {number: math.ceil(size * share) for number, size in sizes.items()}

    def _fetch(self, firsts: dict[int, int], stops: dict[int, int]) -> tuple[list[Records], set[int]]:
        waiting = {number for number, stop in stops.items() if stop > firsts[number]}
        batches: list[Records] = []
        free_bytes, deadline_s = _READ_BYTES, time.monotonic() + _FIRST_RECORD_S
        has_begun = False
        with closing(self.topic.reader()) as reader:
            reader.add({number: firsts[number] for number in waiting})
            while not batches or (waiting and free_bytes > 0 and time.monotonic() < deadline_s):
                batches.append(batch := reader.read(wait=True, most=_BATCH_RECORDS))
                if reader.outage:
                    raise reader.outage
                if len(batch.offsets) and not has_begun:
                    has_begun, deadline_s = True, time.monotonic() + _READ_S
                free_bytes -= len(batch.messages.values.data)
                reached = dict(zip(batch.partitions.tolist(), batch.offsets.tolist(), strict=True))
                done = {number for number, offset in reached.items() if offset + 1 >= stops[number]}
                reader.remove(done := waiting & {*done, *batch.exhausted_at})
                waiting -= done
        if waiting and not has_begun:
            raise FtrlError(
                f'The topic "{self.topic.topic}" holds about {self.records:,} records, but none came within '
                f"{_FIRST_RECORD_S} s.\nCheck the brokers' load and the fetch settings in [kafka.client]."
            )
        return batches, waiting
