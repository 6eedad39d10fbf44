"""Where a topic's scanned records come from."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from ftrl_stream.config import JoinSettings
from ftrl_stream.events import Array, Events
from ftrl_stream.join.clock import drop_future
from ftrl_stream.kafka.log import Look
from ftrl_stream.kafka.reader import Records
from ftrl_stream.training.intake import Intake


class Scanned(NamedTuple):
    """Events, and the partition and offset that each came from."""

    events: Events
    partitions: Array
    offsets: Array
    exhausted_at: dict[int, int]  # for some partitions, an offset before which nothing more will come


class _Assigned(Protocol):
    def add(self, offsets: Mapping[int, int]) -> None: ...
    def remove(self, partitions: set[int]) -> None: ...
    def close(self) -> None: ...


class Reader(_Assigned, Protocol):
    def read(self, wait: bool) -> Records: ...


class Source(_Assigned, Protocol):
    def read(self, wait: bool) -> Scanned: ...


class Log(Protocol):
    topic: str
    topic_id: str | None

    def look(self) -> Look: ...
    def reader(self) -> Reader: ...


class ScanningSource:
    """Reads the topic itself."""

    def __init__(self, reader: Reader, intake: Intake, settings: JoinSettings) -> None:
        self._reader, self._intake, self._settings = reader, intake, settings

    def add(self, offsets: Mapping[int, int]) -> None:
        self._reader.add(offsets)

    def remove(self, partitions: set[int]) -> None:
        self._reader.remove(partitions)

    def read(self, wait: bool) -> Scanned:
        messages, partitions, offsets, exhausted_at = self._reader.read(wait)
        if not len(offsets):
            return Scanned(Events.blank(), partitions, offsets, exhausted_at)
        events = self._intake.scan(messages)
        self._intake.note(messages, events)
        message = events.rows["message"].astype(np.intp)
        if messages.timestamps_ms is not None:
            drop_future(events.rows, messages.timestamps_ms.take(message), self._settings)
        return Scanned(events, partitions.take(message), offsets.take(message), exhausted_at)

    def close(self) -> None:
        self._reader.close()
