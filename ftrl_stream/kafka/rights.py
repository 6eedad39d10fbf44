"""Asks the brokers what this user may do to a model, without doing it."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from confluent_kafka import KafkaError, KafkaException, TopicCollection

from ftrl_stream.kafka.clients import PATIENCE_S, Cluster
from ftrl_stream.kafka.faults import explain, is_refusal
from ftrl_stream.kafka.membership import trainer_id
from ftrl_stream.kafka.topics import topics_of

_NOT_YET = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError.GROUP_ID_NOT_FOUND)


def missing_rights(cluster: Cluster, model_name: str) -> list[str]:
    """What a trainer lacks on the model's group, and on those of its topics that exist. Blocks.

    The transactional ID is left out: the only way to try it would fence a running trainer.
    """
    admin, group, topics = cluster.admin(), trainer_id(model_name), topics_of(model_name)
    asking: dict[str, Any] = {"include_authorized_operations": True, "request_timeout": PATIENCE_S}
    answers = admin.describe_topics(TopicCollection(list(topics)), **asking)
    return [
        *_lacking(f'the topic "{topics.snapshots}"', answers[topics.snapshots], "Read", "Write"),
        *_lacking(f'the topic "{topics.checkpoints}"', answers[topics.checkpoints], "Read", "Write"),
        *_lacking(f'the topic "{topics.rejected}"', answers[topics.rejected], "Write"),
        *_lacking(f'the group "{group}"', admin.describe_consumer_groups([group], **asking)[group], "Read"),
    ]


def _lacking(resource: str, answer: "Future[Any]", *needed: str) -> Iterator[str]:
    try:
        allowed = {operation.name.title() for operation in answer.result().authorized_operations or ()}
    except KafkaException as exception:
        error = exception.args[0]
        if error.code() in _NOT_YET:
            return
        if not is_refusal(error):
            raise explain(error, f"asking for the rights on {resource}") from None
    else:
        # Some services do not tell.
        needed = tuple(right for right in needed if allowed and right not in allowed)
    yield from (f"{right} on {resource}" for right in needed)
