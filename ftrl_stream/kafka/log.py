"""An input topic: its readers, and a steady watch on where its partitions end."""

import threading
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_END,
    Consumer,
    KafkaException,
    TopicCollection,
    TopicPartition,
)

from ftrl_stream.config import JoinSettings, StreamSettings
from ftrl_stream.errors import FtrlError
from ftrl_stream.events import Messages
from ftrl_stream.kafka.clients import Cluster, Config
from ftrl_stream.kafka.faults import StoppedError, explained, is_refusal
from ftrl_stream.kafka.reader import HOW_TO_GO_ON, Reader
from ftrl_stream.kafka.values import value_decoder

_WATCH_TIMEOUT_S = 2.0
_TIMEOUT_S = 10.0
_RESTART_S = 60.0
_PEEK_RECORDS = 500
_UNCOMMITTED = {"isolation.level": "read_uncommitted"}
_SMALL_FETCHES = {
    "max.partition.fetch.bytes": 131_072,
    "queued.min.messages": _PEEK_RECORDS,
    "fetch.wait.max.ms": 10,
}


class Look(NamedTuple):
    """Each partition's true end, open transactions included. Empty if the broker did not answer."""

    at_s: float
    ends: dict[int, int]


def look_period_s(settings: JoinSettings) -> float:
    return min(max(settings.idle_ms / 4000, 0.05), 1.0)


class TopicLog:
    def __init__(self, cluster: Cluster, stream: StreamSettings, look_every_s: float = 1.0) -> None:
        """Blocks for the first look. Raises `FtrlError` if the topic cannot be reached."""
        self.topic, self._cluster = stream.topic, cluster
        self._with_keys = "kafka:key" in (*stream.id_field, stream.time_field, *stream.where)
        self._to_json = value_decoder(cluster.settings, stream)
        self._partitions = cluster.partitions(stream.topic)
        self._watcher = cluster.consumer(_UNCOMMITTED)
        self._admin = None if cluster.embedded else cluster.admin()
        with explained():
            self.topic_id = self._topic_id(_TIMEOUT_S)
        # The watcher is still connecting.
        self._look = Look(time.monotonic(), self._ends(_UNCOMMITTED))
        self._recreated = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(look_every_s,), daemon=True)
        self._thread.start()

    def look(self) -> Look:
        """The latest look. Never blocks. Raises `FtrlError` once the topic has been re-created."""
        if self._recreated:
            raise FtrlError(f'The topic "{self.topic}" was deleted and created again.\n{HOW_TO_GO_ON}')
        return self._look

    def reader(self, rules: Config | None = None, partitions: int = 1) -> Reader:
        """For a reader that must keep so many `partitions` in step."""
        consumer = self._cluster.consumer(rules, partitions)
        return Reader(consumer, self.topic, self._with_keys, self._to_json)

    def starts(self) -> dict[int, int]:
        return self._await_offsets(self._watcher, OFFSET_BEGINNING)

    def true_ends(self) -> dict[int, int]:
        return self._await_offsets(self._watcher, OFFSET_END)

    def readable_ends(self) -> dict[int, int]:
        """The ends as readers see them: before any open transaction."""
        return self._ends({})

    def peeker(self) -> "Peeker":
        return Peeker(self.reader(_SMALL_FETCHES), self._cluster.stop)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._watcher.close()

    def _watch(self, every_s: float) -> None:
        while not self._closed.wait(every_s):
            # Taken first, so that a pause in this process cannot pass for a time in which nothing came.
            at_s = time.monotonic()
            try:
                topic = self._watcher.list_topics(self.topic, _WATCH_TIMEOUT_S).topics[self.topic]
                self._partitions = sorted({*self._partitions, *topic.partitions})
                self._recreated |= self._topic_id(_WATCH_TIMEOUT_S) != self.topic_id
                self._look = Look(at_s, self._offsets(self._watcher, OFFSET_END, _WATCH_TIMEOUT_S))
            except KafkaException:
                self._look = Look(at_s, {})
            # A client queues its log lines and errors until it is polled.
            self._watcher.poll(0)
            if self._admin is not None:
                self._admin.poll(0)

    def _ends(self, rules: Config) -> dict[int, int]:
        with self._cluster.brief_consumer(rules) as consumer:
            return self._await_offsets(consumer, OFFSET_END)

    def _await_offsets(self, consumer: Consumer, which: int) -> dict[int, int]:
        """Outlasts a broker's restart, which a standby that takes over may well run into."""
        deadline_s = time.monotonic() + _RESTART_S
        with explained(f'asking for the offsets of "{self.topic}"'):
            while True:
                try:
                    return self._offsets(consumer, which, _TIMEOUT_S)
                except KafkaException as error:
                    if is_refusal(error.args[0]) or time.monotonic() > deadline_s:
                        raise
                    if self._cluster.stop.wait(0.2):
                        raise StoppedError from None

    def _offsets(self, consumer: Consumer, which: int, timeout_s: float) -> dict[int, int]:
        asked = [TopicPartition(self.topic, number, which) for number in self._partitions]
        found = consumer.offsets_for_times(asked, timeout_s)
        for place in found:
            if place.error:
                raise KafkaException(place.error)
        return {place.partition: place.offset for place in found}

    def _topic_id(self, timeout_s: float) -> str | None:
        if self._admin is None:
            return None
        described = self._admin.describe_topics(TopicCollection([self.topic]), request_timeout=timeout_s)
        return str(described[self.topic].result().topic_id)


def _count(messages: Messages) -> int:
    return len(messages.values.starts)


class Peeker:
    """Reads a few records from anywhere in a topic."""

    def __init__(self, reader: Reader, stop: threading.Event) -> None:
        self._reader, self._stop = reader, stop

    def peek(
        self, offsets: Mapping[int, int], least: int = 1, most: int = _PEEK_RECORDS
    ) -> Iterable[tuple[int, Messages]]:
        """Yield records at each partition's offset, or just after it where that takes `least` of them.

        Blocks for up to 10 s, or for a minute while the Schema Registry is down. Then raises `FtrlError`.
        """
        waiting, deadline_s = set(offsets), time.monotonic() + _TIMEOUT_S
        give_up_s = time.monotonic() + _RESTART_S
        found: dict[int, Messages] = {}
        self._reader.add(offsets)
        while waiting and time.monotonic() < deadline_s:
            records = self._reader.read(wait=True, most=most)
            if outage := self._reader.outage:
                if self._stop.is_set() or time.monotonic() > give_up_s:
                    raise FtrlError(f"{outage}\nCheck kafka.registry.url, and start again. Nothing is lost.")
                deadline_s = time.monotonic() + _TIMEOUT_S
            served = waiting & {*records.exhausted_at}
            for number in waiting & {*records.partitions.tolist()}:
                messages = records.messages.take(records.partitions == number)
                found[number] = max(found.get(number, messages), messages, key=_count)
                if _count(messages) >= least:
                    served.add(number)
            self._reader.remove(served)
            waiting -= served
            yield from ((number, found.pop(number)) for number in served & found.keys())
        if waiting and self._stop.is_set():
            raise StoppedError
        self._reader.remove(waiting)
        yield from found.items()

    def close(self) -> None:
        self._reader.close()
