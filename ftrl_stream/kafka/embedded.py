"""librdkafka's broker inside this process: enough for a demo, and no proof of anything.

It has no admin calls, compaction or fencing. It creates a topic with four partitions when
that is first named, and keeps only the newest 5 MiB of each.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from confluent_kafka import Producer


@contextmanager
def embedded_broker() -> Iterator[str]:
    """Run a broker on a free loopback port, and give its address. Close its clients before leaving."""
    # At the usual level, librdkafka announces the mock on standard error.
    host = Producer({"test.mock.num.brokers": 1, "log_level": 4})
    try:
        (broker,) = host.list_topics(timeout=10).brokers.values()
        yield f"{broker.host}:{broker.port}"
    finally:
        host.close()
