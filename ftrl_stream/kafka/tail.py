"""Reads a topic of versions into a catalogue."""

import time
from collections import deque
from concurrent.futures import Future
from contextlib import closing
from typing import Any

from confluent_kafka import (
    OFFSET_BEGINNING,
    KafkaError,
    KafkaException,
    Message,
    TopicCollection,
    TopicPartition,
)

from ftrl_stream.errors import FtrlError
from ftrl_stream.kafka.clients import PATIENCE_S, Cluster
from ftrl_stream.kafka.faults import explain, is_refusal
from ftrl_stream.kafka.versions import Catalogue, Record
from ftrl_stream.logs import log

_LOOK_EVERY_S = 2.0
_STALLED_AFTER_S = 30.0
_RULES = {
    "isolation.level": "read_committed",  # whatever the user wants of the input topics
    "max.partition.fetch.bytes": 8 * 2**20,  # the default has room for one chunk in a round trip
}


class Tail:
    """Follows one topic through outages, and through its absence, deletion and re-creation.

    A `hurried` one finds the end sooner, and is to be closed once it has.
    """

    def __init__(
        self, cluster: Cluster, topic: str, keeps_payloads: bool, offset: int = 0, hurried: bool = False
    ) -> None:
        self.topic = topic
        self.catalogue = Catalogue(keeps_payloads)
        self.caught_up = False  # has reached the end since it last started
        self.is_missing = False
        self._cluster = cluster
        self._is_hurried = hurried
        self._faults: deque[KafkaError] = deque(maxlen=100)
        self._admin = cluster.admin({"error_cb": self._faults.append})
        self._topic_id: str | None = None
        self._description: Future[Any] | None = None
        self._next_look_s = 0.0
        # A new client takes half a second to look up OFFSET_BEGINNING. If 0 is gone, we start over from it.
        self._open(offset)

    def advance(self, timeout_s: float) -> bool:
        """Read what has come, waiting up to `timeout_s` for the first of it. False if nothing had.

        Raises `RefusedError` if Kafka turns us away, and `FtrlError` for a newer format.
        It may be called again after either.
        """
        self._watch_topic()
        # Even with no time to wait, a reader that is behind has to get on.
        deadline_s = time.monotonic() + max(timeout_s, 0.05)
        has_read = False
        while time.monotonic() < deadline_s:
            message = self._consumer.poll(0 if has_read else timeout_s)
            if message is None:
                break
            self._take(message)
            has_read = True
        return has_read

    def find_end_again(self) -> None:
        """Make `caught_up` wait for all that is committed by now: an end seen before may be stale.

        The tail is hurried from here on.
        """
        self._is_hurried = True
        self._reopen(self.catalogue.next_offset)

    def close(self) -> None:
        self._consumer.close()

    def _open(self, offset: int) -> None:
        make = self._cluster.brief_consumer if self._is_hurried else self._cluster.consumer
        self._consumer = make(_RULES)
        self._consumer.assign([TopicPartition(self.topic, 0, offset)])

    def _reopen(self, offset: int) -> None:
        self._consumer.close()
        self._open(offset)
        self.caught_up = False

    def _start_over(self) -> None:
        # A new client, as the old one remembers the old topic's leader epoch and can stall on it.
        self._reopen(OFFSET_BEGINNING)
        self.catalogue.start_over()

    def _take(self, message: Message) -> None:
        error = message.error()
        if error is None:
            self.catalogue.add(Record(message.key() or b"", message.value()), message.offset() or 0)
        elif error.code() == KafkaError._PARTITION_EOF:
            self.caught_up = True
        elif error.code() == KafkaError._AUTO_OFFSET_RESET:
            self._start_over()
        else:
            self._faults.append(error)

    def _watch_topic(self) -> None:
        """Ask for the topic's ID now and then, without waiting for the answer."""
        self._admin.poll(0)
        if self._description and self._description.done():
            description, self._description = self._description, None
            try:
                self._found(str(description.result().topic_id))
            except KafkaException as error:
                self.is_missing |= error.args[0].code() == KafkaError.UNKNOWN_TOPIC_OR_PART
                self._faults.append(error.args[0])
        if not self._description and time.monotonic() >= self._next_look_s:
            self._next_look_s = time.monotonic() + _LOOK_EVERY_S
            topics = TopicCollection([self.topic])
            self._description = self._admin.describe_topics(topics, request_timeout=PATIENCE_S)[self.topic]
        refusal = next(filter(is_refusal, self._faults), None)
        self._faults.clear()
        if refusal:
            raise explain(refusal, f'reading "{self.topic}"')

    def _found(self, topic_id: str) -> None:
        if self.is_missing or self._topic_id not in (None, topic_id):
            log.info("Reading a newly created topic from its start", topic=self.topic)
            self._start_over()
        self._topic_id, self.is_missing = topic_id, False


def read_catalogue(cluster: Cluster, topic: str, keeps_payloads: bool) -> Catalogue:
    """All that `topic` holds now. Blocks, and raises `FtrlError`."""
    cluster.partitions(topic)
    with closing(Tail(cluster, topic, keeps_payloads, hurried=True)) as tail:
        heard_s = time.monotonic()
        while not tail.caught_up:
            if tail.advance(0.5):
                heard_s = time.monotonic()
            elif time.monotonic() - heard_s > _STALLED_AFTER_S:
                raise FtrlError(
                    f'Kafka stopped answering while reading "{topic}". Try again once it is back.'
                )
        return tail.catalogue
