"""Says what Kafka's errors mean and what to do about them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from confluent_kafka import KafkaError, KafkaException

from ftrl_stream.errors import FtrlError


class RefusedError(FtrlError):
    """Kafka turned us away. Trying again will not help until someone changes a setting or a right."""


class StoppedError(FtrlError):
    def __init__(self) -> None:
        super().__init__("Stopped while Kafka did not answer.\nNothing is lost: start again once it is back.")


_GRANT = "Grant the ACLs that docs/security.md lists"
_REFUSALS = {
    KafkaError._AUTHENTICATION: (
        "Kafka refused the login: the user name, password, token or mechanism is wrong",
        "Check sasl.username, sasl.password and sasl.mechanism in [kafka.client]",
    ),
    KafkaError._SSL: (
        "The TLS connection to Kafka failed",
        "Check security.protocol, ssl.ca.location and, for mutual TLS, ssl.certificate.location and "
        "ssl.key.location in [kafka.client]",
    ),
    KafkaError.TOPIC_AUTHORIZATION_FAILED: ("This Kafka user lacks a right on a topic", _GRANT),
    KafkaError.GROUP_AUTHORIZATION_FAILED: ("This Kafka user lacks a right on a consumer group", _GRANT),
    KafkaError.CLUSTER_AUTHORIZATION_FAILED: ("This Kafka user lacks a right to write at all", _GRANT),
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED: (
        "This Kafka user lacks a right on a transactional ID",
        _GRANT,
    ),
    KafkaError.MSG_SIZE_TOO_LARGE: (
        "Kafka refused a message as too large",
        "Set the topic's max.message.bytes, and any message.max.bytes in [kafka.client], to 1000000 or more",
    ),
    KafkaError.INVALID_SESSION_TIMEOUT: (
        "Kafka refused the session timeout",
        'Set "session.timeout.ms" in [kafka.client] to the broker\'s group.min.session.timeout.ms or more',
    ),
    KafkaError.INVALID_TRANSACTION_TIMEOUT: (
        "Kafka refused the transaction timeout",
        'Set "transaction.timeout.ms" in [kafka.client] to the broker\'s transaction.max.timeout.ms or less',
    ),
}


def is_refusal(error: KafkaError) -> bool:
    return _code_of(error) in _REFUSALS


def _code_of(error: KafkaError) -> int:
    # Under TLS 1.3 a broker rejects a certificate after the handshake, which passes for a lost connection.
    return KafkaError._SSL if "SSL alert number" in error.str() else error.code()


def detail_of(error: KafkaError) -> str:
    """librdkafka's words, less the timings that would make one fault look like many."""
    return re.sub(r" \(after \d+ms in state .*", "", error.str()).rstrip(".")


def explain(error: KafkaError, doing: str = "") -> FtrlError:
    """The cause and the fix. `doing` ends the words "while ...", as in `reading "clicks"`."""
    when = f" while {doing}" if doing else ""
    detail = detail_of(error)
    if not is_refusal(error):
        return FtrlError(f"Kafka failed{when}: {detail}.\nCheck that the cluster is healthy, and try again.")
    cause, fix = _REFUSALS[_code_of(error)]
    return RefusedError(f"{cause}{when and ','}{when} ({detail}).\n{fix}.")


@contextmanager
def fatal_errors_unmasked() -> Iterator[None]:
    """For calls that serve delivery reports, which turn a producer's fatal error into a `SystemError`."""
    try:
        yield
    except SystemError as masked:
        if isinstance(masked.__cause__, KafkaException):
            raise masked.__cause__ from None
        raise


@contextmanager
def explained(doing: str = "") -> Iterator[None]:
    """Turn a `KafkaException` into an `FtrlError` that gives the cause and the fix."""
    try:
        yield
    except KafkaException as exception:
        raise explain(exception.args[0], doing) from None
