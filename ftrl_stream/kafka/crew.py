"""The workers' consumer group, and the topic of examples that they write."""

import threading
import uuid
from collections.abc import Sequence

from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.cimpl import NewPartitions

from ftrl_stream.kafka.clients import PATIENCE_S, Cluster, MissingTopicError
from ftrl_stream.kafka.faults import explain, explained, is_refusal
from ftrl_stream.kafka.membership import Member, trainer_id
from ftrl_stream.kafka.topics import create_missing
from ftrl_stream.kafka.transactions import Transactions
from ftrl_stream.kafka.versions import Record
from ftrl_stream.kafka.writing import Offsets, deliver

# One exploded message can make a block this large.
_LARGEST_BLOCK_BYTES = 16 * 2**20
_EXAMPLES = {
    "cleanup.policy": "delete",
    "retention.ms": str(6 * 3_600_000),
    "segment.ms": "3600000",
    "max.message.bytes": str(_LARGEST_BLOCK_BYTES),
}
_PRODUCER_RULES = {
    "transaction.timeout.ms": 10_000,  # how long a killed worker's open transaction holds the learner up
    "message.max.bytes": _LARGEST_BLOCK_BYTES,
    "queue.buffering.max.kbytes": 65_536,
    "topic.metadata.refresh.interval.ms": 2000,  # until then, a partition just added may count as unknown
}


def examples_topic(model_name: str) -> str:
    return f"{model_name}.examples"


def prepare_examples(cluster: Cluster, model_name: str, partitions: int) -> None:
    """Create the topic of examples, or give it as many partitions as the impressions have. Blocks."""
    topic = examples_topic(model_name)
    try:
        existing = cluster.partitions(topic)
    except MissingTopicError:
        create_missing(cluster, {topic: _EXAMPLES}, partitions)
        # Another worker may have been first, with fewer.
        existing = cluster.partitions(topic)
    if len(existing) >= partitions:
        return
    admin = cluster.admin()
    with explained(f'adding partitions to "{topic}"'):
        try:
            admin.create_partitions([NewPartitions(topic, partitions)], request_timeout=PATIENCE_S)[
                topic
            ].result()
        except KafkaException as error:
            # Another worker was first.
            if error.args[0].code() != KafkaError.INVALID_PARTITIONS:
                raise


class Crew(Member):
    """One worker's membership. A *shift* lasts while its share of the partitions stays the same."""

    def __init__(self, cluster: Cluster, model_name: str, impressions: str, stop: threading.Event) -> None:
        self._cluster, self._model_name, self._impressions, self._stop = (
            cluster,
            model_name,
            impressions,
            stop,
        )
        self._share: frozenset[int] | None = None
        self._transactions: Transactions | None = None
        rules = {"topic.metadata.refresh.interval.ms": 2000}  # how soon an added partition gets a worker
        super().__init__(cluster, f"{model_name}.workers", impressions, rules)

    def begin_shift(self) -> dict[int, int] | None:
        """Our partitions, and the offset to go on from in each: negative where there is none.

        Blocks briefly, and returns None while we have no partition. Raises `Deposed`.
        """
        self._share, self._deposed_because = None, ""
        self.confirm()
        if not self.chosen.wait(0.2) or not (share := self.partitions):
            return None
        self._share = share
        prepare_examples(self._cluster, self._model_name, max(share) + 1)
        # The group's generation fences a worker, so that its ID need not outlive it.
        name = f"{self._group}.{uuid.uuid4().hex}"
        self._transactions = Transactions(self._cluster, self, name, _PRODUCER_RULES)
        while not self._transactions.try_claim(0.2):
            pass
        # Where a trainer has gone further without workers, there is no use in writing what it has read.
        ours, trainers = (
            self._committed(group, share) for group in (self._group, trainer_id(self._model_name))
        )
        return {number: max(ours[number], trainers[number]) for number in share}

    def confirm(self) -> None:
        if self._stop.is_set() or self._share not in (None, self.partitions):
            self.depose("The shift is over.")
        super().confirm()

    def commit(self, blocks: Sequence[tuple[int, bytes]], next_offsets: dict[int, int]) -> None:
        """Write blocks to their partitions, and commit our offsets with them. Blocks. Raises `Deposed`."""
        topic = examples_topic(self._model_name)

        def write(producer: Producer) -> Offsets:
            records = [Record(b"", block) for _, block in blocks]
            deliver(producer, topic, records, self.confirm, [number for number, _ in blocks])
            return {(self._impressions, number): offset for number, offset in next_offsets.items()}

        assert self._transactions is not None
        self._transactions.commit(topic, write)

    def _committed(self, group: str, share: frozenset[int]) -> dict[int, int]:
        """Waits for the transactions that still hold offsets of the group."""
        asked = [TopicPartition(self._impressions, number) for number in share]
        rules = {"group.id": group, "isolation.level": "read_committed"}
        with self._cluster.brief_consumer(rules) as consumer:
            while True:
                self.confirm()
                try:
                    found = consumer.committed(asked, 2)
                    if not any(place.error for place in found):
                        return {place.partition: place.offset for place in found}
                    raise KafkaException(next(place.error for place in found if place.error))
                except KafkaException as error:
                    if is_refusal(error.args[0]):
                        raise explain(error.args[0], f'reading the offsets of the group "{group}"') from None
                    self._stop.wait(0.2)
