"""Makes Kafka clients with safe settings."""

from typing import Any

from confluent_kafka import Consumer, KafkaException, Producer
from confluent_kafka.admin import AdminClient

from ftrl_stream.config import KafkaSettings
from ftrl_stream.errors import SettingsError
from ftrl_stream.monitoring.logs import log

Config = dict[str, Any]

# Users may change these in [kafka.client].
_CONSUMER_TUNING: Config = {
    "fetch.queue.backoff.ms": 10,
    "fetch.wait.max.ms": 100,
    "queued.max.messages.kbytes": 32_768,
    "isolation.level": "read_committed",
}
_CONSUMER_RULES: Config = {
    "group.id": "ftrl-stream",  # librdkafka wants one, though a reader never joins it
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "auto.offset.reset": "error",  # any other value skips lost records in silence
    "enable.partition.eof": True,
}


class Cluster:
    """The source of all clients of one cluster. Keyword settings beat the user's."""

    def __init__(self, settings: KafkaSettings) -> None:
        self.settings = settings

    def consumer(self, rules: Config | None = None) -> Consumer:
        consumer: Consumer = self._make(Consumer, _CONSUMER_TUNING, _CONSUMER_RULES | (rules or {}))
        return consumer

    def producer(self, rules: Config | None = None) -> Producer:
        producer: Producer = self._make(Producer, {}, {"enable.idempotence": True} | (rules or {}))
        return producer

    def admin(self) -> AdminClient:
        admin: AdminClient = self._make(AdminClient, {}, {})
        return admin

    def _make(self, kind: Any, tuning: Config, rules: Config) -> Any:
        ours = {"bootstrap.servers": self.settings.bootstrap_servers, "client.id": "ftrl-stream"}
        try:
            return kind(ours | tuning | self.settings.client | rules | {"logger": log.bind()._logger})
        except KafkaException as error:
            raise SettingsError(f"[kafka.client] is not valid: {error.args[0].str()}") from None
