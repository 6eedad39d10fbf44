"""Consumes Avro or Protobuf records and turns them into JSON bytes, with the libraries alone."""

import base64
import functools
import io
import json
import sys

import msgspec
from confluent_kafka import Consumer
from confluent_kafka.schema_registry import SchemaRegistryClient

form, broker, url, records, *topics = sys.argv[1:]
registry = SchemaRegistryClient({"url": url})


@functools.cache
def avro(schema_id):
    import fastavro

    schema = fastavro.parse_schema(json.loads(registry.get_schema(schema_id).schema_str))
    return lambda value: fastavro.schemaless_reader(io.BytesIO(value[5:]), schema)


@functools.cache
def protobuf(schema_id):
    from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

    text = registry.get_schema(schema_id, fmt="serialized").schema_str
    file = descriptor_pb2.FileDescriptorProto.FromString(base64.b64decode(text))
    (message,) = message_factory.GetMessages([file], descriptor_pool.DescriptorPool()).values()
    options = {"preserving_proto_field_name": True, "always_print_fields_with_no_presence": True}
    return lambda value: json_format.MessageToDict(message.FromString(value[6:]), **options)


reader = {"avro": avro, "protobuf": protobuf}[form]
settings = {"group.id": topics[0], "auto.offset.reset": "earliest", "enable.auto.commit": False}
consumer = Consumer({"bootstrap.servers": broker, "fetch.queue.backoff.ms": 10} | settings)
consumer.subscribe(topics)
left = int(records)
while left:
    values = [record.value() for record in consumer.consume(5000, 0.05)]
    left -= len([msgspec.json.encode(reader(int.from_bytes(value[1:5]))(value)) for value in values])
consumer.close()
