"""Reads records and does nothing with them. Arguments: broker, impressions, clicks, partitions, records."""

import sys

from confluent_kafka import Consumer, TopicPartition

broker, *topics = sys.argv[1:4]
partitions, unread = map(int, sys.argv[4:6])
consumer = Consumer(
    {
        "bootstrap.servers": broker,
        "group.id": "bench",
        "enable.auto.commit": False,
        "enable.auto.offset.store": False,
        "fetch.queue.backoff.ms": 10,
        "fetch.wait.max.ms": 10,
    }
)
consumer.assign([TopicPartition(topic, index, 0) for topic in topics for index in range(partitions)])
while unread:
    values = [message.value() for message in consumer.consume(min(unread, 5000), 1.0)]
    unread -= len(values)
consumer.close()
print("{}")
