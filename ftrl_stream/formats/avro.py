"""Turns Avro records into JSON."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import fastavro
import msgspec

from ftrl_stream.formats.scalars import shortest_float32, to_json

_SHORTEST = "ftrl-shortest"

fastavro.read.LOGICAL_READERS[f"float-{_SHORTEST}"] = lambda value, *_: shortest_float32(value)


def avro_decoder(schemas: Sequence[str]) -> Callable[[bytes], bytes]:
    """For records of the last schema, which may use the names that the others define."""
    named: dict[str, Any] = {}
    for text in schemas:
        schema = fastavro.parse_schema(_mark_floats(msgspec.json.decode(text)), named)

    def decode(body: bytes) -> bytes:
        stream = io.BytesIO(body)
        record = fastavro.schemaless_reader(stream, schema, None)
        # Avro has no tags, so leftover bytes are often the only sign of the wrong schema.
        if stream.read(1):
            raise ValueError("it is longer than its schema says")
        return to_json(record)

    return decode


def _mark_floats(schema: Any) -> Any:
    if schema == "float" or (isinstance(schema, dict) and schema.get("type") == "float"):
        return {"type": "float", "logicalType": _SHORTEST}
    if isinstance(schema, list):
        return list(map(_mark_floats, schema))
    if isinstance(schema, dict):
        marked = schema | {key: _mark_floats(schema[key]) for key in ("items", "values") if key in schema}
        if "fields" in schema:
            marked["fields"] = [field | {"type": _mark_floats(field["type"])} for field in schema["fields"]]
        return marked
    return schema
