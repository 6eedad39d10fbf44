"""A group member's writes: each commits whole, and only while the group still names this process."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress

from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition

from ftrl_stream.errors import FtrlError
from ftrl_stream.kafka.clients import Cluster, Config, MissingTopicError
from ftrl_stream.kafka.faults import explain, fatal_errors_unmasked, is_refusal
from ftrl_stream.kafka.membership import Candidate, Deposed, Member, trainer_id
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
# Connecting on demand, one claim in five misses its connection and waits half a second to try again.
_RULES |= {"enable.sparse.connections": False}


class Transactions:
    def __init__(self, cluster: Cluster, member: Member, transactional_id: str, rules: Config | None = None):
        self._member = member
        self._id = transactional_id
        self._producer = cluster.producer(_RULES | {"transactional.id": transactional_id} | (rules or {}))

    def try_claim(self, timeout_s: float) -> bool:
        """True once we are chosen, no earlier holder of our ID can write, and what it left is settled."""
        self._member.confirm()
        if not self._member.chosen.wait(timeout_s):
            return False
        try:
            self._producer.init_transactions(_STEP_S)
        except KafkaException as exception:
            if exception.args[0].retriable():
                return False
            raise explain(exception.args[0], f'claiming "{self._id}"') from None
        return True

    def commit(self, topic: str, write: Callable[[Producer], Offsets]) -> None:
        """Commit what `write` delivers to `topic`, and the group offsets that it returns.

        Blocks until one attempt has committed. Raises `Deposed`, or `FtrlError` if Kafka refuses.
        """
        while True:
            try:
                return self._attempt(write)
            except KafkaException as exception:
                self._recover(exception.args[0], topic)
            except Deposed:
                # A transaction left open would hide all later records from readers until it timed out.
                with suppress(KafkaException), fatal_errors_unmasked():
                    self._producer.abort_transaction(_STEP_S)
                raise

    def _attempt(self, write: Callable[[Producer], Offsets]) -> None:
        self._await_proof()
        self._producer.begin_transaction()
        positions = [
            TopicPartition(*partition, offset) for partition, offset in write(self._producer).items()
        ]
        proof = self._await_proof()
        self._persist(lambda: self._producer.send_offsets_to_transaction(positions, proof, _STEP_S))
        self._persist(lambda: self._producer.commit_transaction(_STEP_S))

    def _await_proof(self) -> object:
        self._member.confirm()
        while not self._member.chosen.wait(_RETRY_AFTER_S):
            self._member.confirm()
        return self._member.proof

    def _persist(self, step: Callable[[], None]) -> None:
        while True:
            try:
                return self._watched(step)
            except KafkaException as exception:
                if not exception.args[0].retriable():
                    raise
                self._member.confirm()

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
                self._member.depose("Kafka's client is stuck in a transaction.")
            self._member.confirm()
        outcome.result()

    def _recover(self, error: KafkaError, topic: str) -> None:
        try:
            self._persist(lambda: self._producer.abort_transaction(_STEP_S))
        except KafkaException as exception:
            # This producer is done for, most likely fenced. Only a new election can tell who goes on.
            error = error if is_refusal(error) else exception.args[0]
            self._member.depose(f"Kafka has fenced this process: {error.str()}")
        if is_refusal(error):
            raise explain(error, f'writing to "{topic}"')
        self._member.confirm()
        log.info("A transaction was aborted and will be tried again", topic=topic, cause=error.str())
        time.sleep(_RETRY_AFTER_S)


class OwnerTransactions(Transactions):
    """The writes of a model's owner to its snapshot and checkpoint topics."""

    def __init__(self, cluster: Cluster, model_name: str, candidate: Candidate) -> None:
        super().__init__(cluster, candidate, trainer_id(model_name))
        self._cluster, self._model_name, self._candidate = cluster, model_name, candidate
        self._token_offset = 0
        self._next_look_s = 0.0

    def try_claim(self, timeout_s: float) -> bool:
        self._candidate.has_claimed = super().try_claim(timeout_s)
        return self._candidate.has_claimed

    def send(self, topic: str, records: Callable[[], Iterable[Record]], offsets: Offsets) -> list[int]:
        written_at: list[int] = []

        def write(producer: Producer) -> Offsets:
            self._next_look_s = time.monotonic() + _STEP_S / 2
            written_at[:] = deliver(producer, topic, records(), lambda: self._while_undelivered(topic))
            # Without an offset the group is not asked. This one also spares lag tools a false alarm.
            token = topics_of(self._model_name).snapshots
            if topic == token:
                self._token_offset = written_at[-1] + 1
            return {**offsets, (token, 0): self._token_offset}

        self.commit(topic, write)
        return written_at

    def _recover(self, error: KafkaError, topic: str) -> None:
        super()._recover(error, topic)
        self._while_undelivered(topic)

    def _while_undelivered(self, topic: str) -> None:
        self._member.confirm()
        if time.monotonic() >= self._next_look_s:
            # The client would wait for a deleted topic until the transaction had timed out.
            with suppress(FtrlError):
                try:
                    self._cluster.partitions(topic, patience_s=1)
                except MissingTopicError:
                    restore_topics(self._cluster, self._model_name)
            self._next_look_s = time.monotonic() + _STEP_S
