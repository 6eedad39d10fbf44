"""The owner's writes: each commits whole, and only while the group still names this process."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress

from confluent_kafka import KafkaError, KafkaException, TopicPartition

from ftrl_stream.errors import FtrlError
from ftrl_stream.kafka.clients import Cluster, MissingTopicError
from ftrl_stream.kafka.faults import explain, fatal_errors_unmasked, is_refusal
from ftrl_stream.kafka.membership import Deposed, Membership, trainer_id
from ftrl_stream.kafka.topics import restore_topics, topics_of
from ftrl_stream.kafka.versions import Record
from ftrl_stream.kafka.writing import PRODUCER_RULES, Offsets, deliver
from ftrl_stream.logs import log

_STEP_S = 2.0  # the longest that a wait goes on without asking whether we still own the model
_RETRY_AFTER_S = 0.25
_HUNG_AFTER_S = 30.0
# librdkafka's send_offsets_to_transaction can outstay any timeout once the client has dropped the group's
# coordinator from its list of brokers (confluentinc/librdkafka#5511). Bootstrapping again drops them all.
_RULES = PRODUCER_RULES | {"metadata.recovery.strategy": "none"}


class Transactions:
    def __init__(self, cluster: Cluster, model_name: str, membership: Membership) -> None:
        self._cluster = cluster
        self._model_name = model_name
        self._membership = membership
        self._token_offset = 0
        self._next_look_s = 0.0
        self._producer = cluster.producer(_RULES | {"transactional.id": trainer_id(model_name)})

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
                with suppress(KafkaException), fatal_errors_unmasked():
                    self._producer.abort_transaction(_STEP_S)
                raise

    def _attempt(self, topic: str, records: Iterable[Record], offsets: Offsets) -> list[int]:
        self._await_proof()
        self._producer.begin_transaction()
        self._next_look_s = time.monotonic() + _STEP_S / 2
        written_at = deliver(self._producer, topic, records, lambda: self._while_undelivered(topic))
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

    def _while_undelivered(self, topic: str) -> None:
        self._membership.confirm()
        if time.monotonic() >= self._next_look_s:
            # The client would wait for a deleted topic until the transaction had timed out.
            with suppress(FtrlError):
                try:
                    self._cluster.partitions(topic, patience_s=1)
                except MissingTopicError:
                    restore_topics(self._cluster, self._model_name)
            self._next_look_s = time.monotonic() + _STEP_S

    def _await_proof(self) -> object:
        self._membership.confirm()
        while not self._membership.chosen.wait(_RETRY_AFTER_S):
            self._membership.confirm()
        return self._membership.proof

    def _persist(self, step: Callable[[], None]) -> None:
        while True:
            try:
                return self._watched(step)
            except KafkaException as exception:
                if not exception.args[0].retriable():
                    raise
                self._membership.confirm()

    def _watched(self, step: Callable[[], object]) -> None:
        """Run `step` in a thread that can be left behind, as a broker that leaves can still hang it."""
        outcome: Future[object] = Future()

        def run() -> None:
            try:
                with fatal_errors_unmasked():
                    outcome.set_result(step())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="transaction", daemon=True).start()
        deadline_s = time.monotonic() + _HUNG_AFTER_S
        while wait([outcome], 2 * _STEP_S).not_done:
            if time.monotonic() > deadline_s:
                self._membership.depose("Kafka's client is stuck in a transaction.")
            self._membership.confirm()
        outcome.result()

    def _recover(self, error: KafkaError, topic: str) -> None:
        try:
            self._persist(lambda: self._producer.abort_transaction(_STEP_S))
        except KafkaException as exception:
            # This producer is done for, most likely fenced. Only a new election can tell who goes on.
            error = error if is_refusal(error) else exception.args[0]
            self._membership.depose(f"Kafka has fenced this trainer: {error.str()}")
        if is_refusal(error):
            raise explain(error, f'writing to "{topic}"')
        self._membership.confirm()
        log.info("A transaction was aborted and will be tried again", topic=topic, cause=error.str())
        self._while_undelivered(topic)
        time.sleep(_RETRY_AFTER_S)
