"""The topics that belong to a model."""

import time
from contextlib import suppress
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import ConfigResource  # type: ignore[attr-defined]
from confluent_kafka.cimpl import NewTopic

from ftrl_stream.errors import FtrlError
from ftrl_stream.kafka.clients import PATIENCE_S, Cluster, MissingTopicError
from ftrl_stream.kafka.faults import explained
from ftrl_stream.logs import log

# The cleaner never touches the newest segment, which by default stays open for 1 GiB or a week.
_SMALL_SEGMENTS = {"segment.bytes": str(16 * 2**20), "segment.ms": "60000"}
_VERSIONS = _SMALL_SEGMENTS | {
    "cleanup.policy": "compact",
    "min.cleanable.dirty.ratio": "0.1",
    "min.compaction.lag.ms": "0",
    "delete.retention.ms": "600000",
}
_REJECTED = {"cleanup.policy": "delete", "retention.ms": "604800000", "segment.ms": "86400000"}


class ModelTopics(NamedTuple):
    snapshots: str
    checkpoints: str
    rejected: str


def topics_of(model_name: str) -> ModelTopics:
    return ModelTopics(*(f"{model_name}.{kind}" for kind in ModelTopics._fields))


def prepare_topics(cluster: Cluster, model_name: str, dry_run: bool = False) -> None:
    """Create the model's topics, or verify that they cannot lose it. Blocks, and raises `FtrlError`.

    With `dry_run`, the broker only says whether it would create them.
    """
    if cluster.embedded:
        return
    topics = topics_of(model_name)
    missing = {}
    for topic, config in zip(topics, (_VERSIONS, _VERSIONS, _REJECTED), strict=True):
        try:
            partitions = cluster.partitions(topic)
        except MissingTopicError:
            missing[topic] = config
        else:
            if topic != topics.rejected:
                _verify(cluster, topic, len(partitions))
    if missing:
        create_missing(cluster, missing, dry_run=dry_run)


def restore_topics(cluster: Cluster, model_name: str) -> None:
    """For topics deleted under a running trainer. Blocks, and only logs a failure: callers try again."""
    try:
        prepare_topics(cluster, model_name)
    except FtrlError as error:
        log.warning("A topic of the model is missing and cannot be created", cause=str(error))
        time.sleep(PATIENCE_S)  # or the callers' tries would flood the log


def create_missing(
    cluster: Cluster, configs: dict[str, dict[str, str]], partitions: int = 1, dry_run: bool = False
) -> None:
    """Create a topic for each key, unless it exists. Blocks until brokers know them. Raises `FtrlError`."""
    admin = cluster.admin()
    wanted = [
        NewTopic(topic, num_partitions=partitions, replication_factor=-1, config=config)
        for topic, config in configs.items()
    ]
    answers = admin.create_topics(wanted, request_timeout=PATIENCE_S, validate_only=dry_run)
    for topic in configs:
        with explained(f'creating "{topic}", which you may also do yourself as docs/snapshots.md shows'):
            try:
                answers[topic].result()
                if not dry_run:
                    log.info("Created a topic", topic=topic)
            except KafkaException as error:
                # Two trainers may start together.
                if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                    raise
    if not dry_run:
        for topic in configs:
            _await_topic(cluster, topic)


def _await_topic(cluster: Cluster, topic: str) -> None:
    """Brokers hear of a topic a moment after its creation is confirmed."""
    deadline_s = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline_s:
        with suppress(MissingTopicError):
            cluster.partitions(topic)
            return
        time.sleep(0.02)


def topic_config(cluster: Cluster, topic: str) -> dict[str, str]:
    """Blocks, and raises `FtrlError`."""
    admin = cluster.admin()
    resource = ConfigResource("topic", topic)
    with explained(f'reading the settings of "{topic}"'):
        config = admin.describe_configs([resource], request_timeout=PATIENCE_S)[resource].result()
    return {name: entry.value for name, entry in config.items()}


def _verify(cluster: Cluster, topic: str, partitions: int) -> None:
    if partitions != 1:
        raise FtrlError(
            f'"{topic}" has {partitions} partitions, but versions keep their order only in one.\n'
            "Delete it and let the trainer create it, or choose another model.name."
        )
    if (policy := topic_config(cluster, topic)["cleanup.policy"]) != "compact":
        raise FtrlError(
            f'"{topic}" has cleanup.policy={policy}, so retention could delete the only copy of the model.\n'
            f"Run: kafka-configs.sh --bootstrap-server {cluster.settings.bootstrap_servers} --alter "
            f"--topic {topic} --add-config cleanup.policy=compact"
        )
