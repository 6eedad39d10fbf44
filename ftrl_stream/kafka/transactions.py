"""The owner's writes: each commits whole, and only while the group still names this process."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from confluent_kafka import KafkaError, KafkaException, TopicPartition

from ftrl_stream.kafka.clients import Cluster
from ftrl_stream.kafka.faults import explain, is_refusal
from ftrl_stream.kafka.membership import Deposed, Membership, trainer_id
from ftrl_stream.kafka.topics import restore_topics, topics_of
from ftrl_stream.kafka.versions import Record
from ftrl_stream.kafka.writing import PRODUCER_RULES, Offsets, deliver
from ftrl_stream.monitoring.logs import log

_STEP_S = 2.0  # the longest that a wait goes on without asking whether we still own the model
_RETRY_AFTER_S = 0.25
_MISSING_TOPIC = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_TOPIC, KafkaError._UNKNOWN_PARTITION)


class Transactions:
    def __init__(self, cluster: Cluster, model_name: str, membership: Membership) -> None:
        self._cluster = cluster
        self._model_name = model_name
        self._membership = membership
        self._token_offset = 0
        rules = {"transactional.id": trainer_id(model_name), "topic.metadata.propagation.max.ms": 2000}
        self._producer = cluster.producer(PRODUCER_RULES | rules)

    def try_claim(self, timeout_s: float) -> bool:
        """True once we are elected, no earlier owner can write, and what one left open is settled."""
        self._membership.confirm()
        if not self._membership.chosen.wait(timeout_s):
            return False
        try:
            self._producer.init_transactions(_STEP_S)
        except KafkaException as exception:
            if exception.args[0].retriable():
                return False
            raise explain(exception.args[0], f'claiming "{trainer_id(self._model_name)}"') from None
        self._membership.has_claimed = True
        return True

    def send(self, topic: str, records: Callable[[], Iterable[Record]], offsets: Offsets) -> list[int]:
        """Blocks until one attempt has committed. Raises `Deposed`, or `FtrlError` if Kafka refuses."""
        while True:
            try:
                return self._attempt(topic, records(), offsets)
            except KafkaException as exception:
                self._recover(exception.args[0], topic)
            except Deposed:
                # A transaction left open would hide a rollback from replicas until it timed out.
                with suppress(KafkaException):
                    self._producer.abort_transaction(_STEP_S)
                raise

    def _attempt(self, topic: str, records: Iterable[Record], offsets: Offsets) -> list[int]:
        self._await_proof()
        self._producer.begin_transaction()
        written_at = deliver(self._producer, topic, records, self._membership.confirm)
        # Without an offset the group is not asked. This one also spares lag tools a false alarm.
        token = topics_of(self._model_name).snapshots
        if topic == token:
            self._token_offset = written_at[-1] + 1
        committed = {**offsets, (token, 0): self._token_offset}
        positions = [TopicPartition(*partition, offset) for partition, offset in committed.items()]
        proof = self._await_proof()
        self._persist(lambda: self._producer.send_offsets_to_transaction(positions, proof, _STEP_S))
        self._persist(lambda: self._producer.commit_transaction(_STEP_S))
        return written_at

    def _await_proof(self) -> object:
        self._membership.confirm()
        while not self._membership.chosen.wait(_RETRY_AFTER_S):
            self._membership.confirm()
        return self._membership.proof

    def _persist(self, step: Callable[[], None]) -> None:
        while True:
            try:
                return step()
            except KafkaException as exception:
                if not exception.args[0].retriable():
                    raise
                self._membership.confirm()

    def _recover(self, error: KafkaError, topic: str) -> None:
        try:
            self._persist(lambda: self._producer.abort_transaction(_STEP_S))
        except KafkaException as exception:
            # This producer is done for, most likely fenced. Only a new election can tell who goes on.
            self._membership.depose(f"Kafka has fenced this trainer: {exception.args[0].str()}")
        if is_refusal(error):
            raise explain(error, f'writing to "{topic}"')
        self._membership.confirm()
        log.info("A transaction was aborted and will be tried again", topic=topic, cause=error.str())
        if error.code() in _MISSING_TOPIC:
            restore_topics(self._cluster, self._model_name)
        time.sleep(_RETRY_AFTER_S)
