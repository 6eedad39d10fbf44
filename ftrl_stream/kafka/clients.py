"""Makes Kafka clients with safe settings."""

import difflib
import logging
import threading
import time
from typing import Any, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient

from ftrl_stream.config import KafkaSettings
from ftrl_stream.errors import FtrlError, SettingsError
from ftrl_stream.kafka.credentials import oauth_token_source, redact, resolve_references
from ftrl_stream.kafka.faults import detail_of, explain, explained, is_refusal
from ftrl_stream.logs import log

__all__ = ["Cluster", "Config", "MissingTopicError", "explained"]

Config = dict[str, Any]
Client = TypeVar("Client", Consumer, Producer, AdminClient)

PATIENCE_S = 7.0  # for a broker's first answer
_REPEAT_LOG_AFTER_S = 30.0
# Smaller shares cost the broker too much. librdkafka raises one where a producer's batch is larger.
_FETCH_BYTES, _LEAST_SHARE_BYTES, _MOST_SHARE_BYTES = 8 * 2**20, 48 * 2**10, 2**20

# Users may change these in [kafka.client].
_TUNING: Config = {"client.id": "ftrl-stream", "reconnect.backoff.max.ms": 1000}
# A new client waits half of this before its first request. In an outage, a consumer retries that often.
_QUICK_START: Config = {"reconnect.backoff.ms": 20}
_CONSUMER_TUNING: Config = {
    "group.id": "ftrl-stream",  # librdkafka wants one, though a reader never joins it
    "fetch.queue.backoff.ms": 10,
    "fetch.wait.max.ms": 100,
    "queued.max.messages.kbytes": 32_768,
    "isolation.level": "read_committed",
}
_CONSUMER_RULES: Config = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "auto.offset.reset": "error",  # any other value skips lost records in silence
    "enable.partition.eof": True,
}


class MissingTopicError(FtrlError):
    """The cluster answers, and has no such topic."""


class Cluster:
    """The source of all clients of one cluster. A client's `rules` beat the user's settings.

    `embedded` is for librdkafka's own broker, which has no administration, groups or transactions to
    speak of. Making a client raises `SettingsError`, and does not wait for a broker.
    """

    def __init__(self, settings: KafkaSettings, embedded: bool = False) -> None:
        self.settings = settings
        self.embedded = embedded
        self.stop = threading.Event()  # once set, long waits end early
        self._next_log_s: dict[str, float] = {}

    def consumer(self, rules: Config | None = None, partitions: int = 1) -> Consumer:
        """The more `partitions` it reads, the less it fetches of each at a time."""
        share_bytes = min(max(_FETCH_BYTES // max(partitions, 1), _LEAST_SHARE_BYTES), _MOST_SHARE_BYTES)
        tuning = _CONSUMER_TUNING | {"max.partition.fetch.bytes": share_bytes}
        return self._make(Consumer, tuning, _CONSUMER_RULES | (rules or {}))

    def brief_consumer(self, rules: Config | None = None) -> Consumer:
        """Starts, and finds a topic's end, sooner. Kept for long, it would cost CPU."""
        tuning = _CONSUMER_TUNING | _QUICK_START | {"fetch.wait.max.ms": 5}
        return self._make(Consumer, tuning, _CONSUMER_RULES | (rules or {}))

    def producer(self, rules: Config | None = None) -> Producer:
        return self._make(Producer, {}, {"enable.idempotence": True} | (rules or {}))

    def admin(self, rules: Config | None = None) -> AdminClient:
        return self._make(AdminClient, _QUICK_START, rules or {})

    def partitions(self, topic: str, patience_s: float = PATIENCE_S) -> list[int]:
        """The topic's partitions. Blocks, and raises `FtrlError` with the cause and the fix."""
        faults: list[KafkaError] = []
        admin = self.admin({"error_cb": faults.append, "log_level": 0})
        deadline_s = time.monotonic() + patience_s
        while time.monotonic() < deadline_s:
            try:
                found = admin.list_topics(topic, timeout=1).topics[topic]
                if found.error is None:
                    return sorted(found.partitions)
                if found.error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                    raise _missing(topic, list(admin.list_topics(timeout=1).topics))
                faults.append(found.error)
                time.sleep(0.1)
            except KafkaException:
                admin.poll(0)  # hands `faults` the reason for the silence
            if refusal := next(filter(is_refusal, faults), None):
                raise explain(refusal, f'looking for "{topic}"')
        reasons = [detail_of(fault) for fault in faults if fault.code() != KafkaError._ALL_BROKERS_DOWN]
        raise FtrlError(
            f"Cannot reach Kafka at {self.settings.bootstrap_servers}: {(reasons or ['no answer'])[-1]}.\n"
            "Check kafka.bootstrap_servers, that the broker is running, and that security.protocol in "
            "[kafka.client] is its listener's."
        )

    def _make(self, kind: type[Client], tuning: Config, rules: Config) -> Client:
        # Read afresh for each client, so that a rotated password is picked up.
        users = resolve_references(self.settings.client)
        ours: Config = {
            "bootstrap.servers": self.settings.bootstrap_servers,
            # A misspelt topic must stay missing, but the embedded broker has no other way to make one.
            "allow.auto.create.topics": self.embedded,
            "logger": _ClientLog(users, self._next_log_s),
        }
        if callback := self.settings.oauth_callback:
            ours["oauth_cb"] = oauth_token_source(callback, users.get("sasl.oauthbearer.config"))
        try:
            return kind(_TUNING | tuning | users | ours | rules)
        except (KafkaException, TypeError, ValueError) as error:
            cause = error.args[0].str() if isinstance(error.args[0], KafkaError) else str(error)
            raise SettingsError(f"[kafka.client] is not valid: {redact(cause, users)}") from None


def _missing(topic: str, existing: list[str]) -> MissingTopicError:
    nearest = difflib.get_close_matches(topic, existing, n=1)
    fix = f'Did you mean "{nearest[0]}"?' if nearest else "Create it, or name another in the settings."
    return MissingTopicError(f'There is no topic "{topic}". {fix}')


class _ClientLog:
    """Takes librdkafka's log lines. In an outage every client repeats its own many times a second."""

    def __init__(self, client: Config, next_log_s: dict[str, float]) -> None:
        self._client = client
        self._next_log_s = next_log_s

    def log(self, level: int, _format: str, facility: str, _client_name: str, text: str) -> None:
        # [kafka.client] serves producers and consumers alike, and each warns of the other's settings.
        if facility == "CONFWARN" or time.monotonic() < self._next_log_s.get(facility, 0):
            return
        if level > logging.DEBUG:  # debugging lines come only to those who set "debug", and all are wanted
            self._next_log_s[facility] = time.monotonic() + _REPEAT_LOG_AFTER_S
        write = log.warning if level >= logging.WARNING else log.info
        write("Kafka's client reports", facility=facility, detail=redact(text, self._client))
