"""Elects one trainer: whichever member of the model's consumer group is given its snapshot partition."""

import threading

from confluent_kafka import OFFSET_END, Consumer, KafkaError, KafkaException, TopicPartition

from ftrl_stream.kafka.clients import Cluster, Config
from ftrl_stream.kafka.faults import explain, is_refusal
from ftrl_stream.kafka.topics import topics_of

_SESSION_MS = 6000  # the least that a broker allows by default
_GROUP_RULES: Config = {
    "group.protocol": "classic",  # the newer protocol's session is the broker's to set, and lasts 45 s
    "partition.assignment.strategy": "cooperative-sticky",  # a standby that joins takes nothing away
    "heartbeat.interval.ms": 500,  # how soon a standby hears that the owner has left
    "enable.partition.eof": False,
}


class Deposed(Exception):
    """This process no longer owns the model. Whatever it has learned since its last checkpoint is void."""


def trainer_id(model_name: str) -> str:
    """The name of the trainers' consumer group, and their transactional ID."""
    return f"{model_name}.trainer"


class Membership:
    """Takes part in the group from a thread of its own, so that no slow step of training stalls a rebalance.

    A lost session does not depose: a broker's restart outlasts one. The owner trains on, and cannot commit
    until the group has chosen again. If another has owned the model meanwhile, the producer is fenced.
    """

    def __init__(self, cluster: Cluster, model_name: str) -> None:
        self.chosen = threading.Event()
        self.proof: object = None  # the group's metadata from when it last chose this member
        self.passed_over = False  # the group's last choice was another
        self.has_claimed = False  # before that, being passed over is just standing by
        self._refusal: Exception | None = None
        self._deposed_because = ""
        self._leaving = threading.Event()
        self._group = trainer_id(model_name)
        session = {"session.timeout.ms": cluster.settings.client.get("session.timeout.ms", _SESSION_MS)}
        consumer = cluster.consumer(_GROUP_RULES | session | {"group.id": self._group})
        consumer.subscribe([topics_of(model_name).snapshots], self._assigned, self._revoked, self._revoked)
        self._thread = threading.Thread(target=self._run, args=[consumer], name="election", daemon=True)
        self._thread.start()

    def confirm(self) -> None:
        """Raises `Deposed` once the model is another's, and `FtrlError` if Kafka refuses us the group."""
        if self._refusal:
            raise self._refusal
        if self.has_claimed and self.passed_over:
            self.depose("The group has chosen another trainer.")
        if self._deposed_because:
            raise Deposed(self._deposed_because)

    def depose(self, reason: str) -> None:
        self._deposed_because = self._deposed_because or reason

    def leave(self) -> None:
        """Blocks for at most 3 s, as a dead broker would never confirm."""
        self.depose("This trainer is stopping.")
        self._leaving.set()
        self._thread.join(3)

    def _run(self, consumer: Consumer) -> None:
        try:
            while not self._leaving.is_set():
                message = consumer.poll(0.2)
                if message is not None and (error := message.error()):
                    self._report(error)
        except KafkaException as error:
            self._report(error.args[0])
        finally:
            self.depose("The election's client failed.")
            consumer.close()

    def _report(self, error: KafkaError) -> None:
        if is_refusal(error):
            self._refusal = explain(error, f'joining the group "{self._group}"')

    def _assigned(self, consumer: Consumer, added: list[TopicPartition]) -> None:
        """Called after every rebalance, whether it added a partition or not."""
        # The partition is only a token: nothing is read from it here.
        tokens = [TopicPartition(each.topic, each.partition, OFFSET_END) for each in added]
        consumer.incremental_assign(tokens)
        consumer.pause(tokens)
        self.passed_over = all(each.partition != 0 for each in consumer.assignment())
        if not self.passed_over:
            # Taken here alone: out of the group, the metadata is blank, and brokers let blank metadata pass.
            self.proof = consumer.consumer_group_metadata()
            self.chosen.set()

    def _revoked(self, _consumer: Consumer, _partitions: list[TopicPartition]) -> None:
        self.chosen.clear()
