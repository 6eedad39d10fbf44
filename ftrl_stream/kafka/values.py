"""Brings the values of a topic's records to JSON, whatever the stream's format."""

from collections.abc import Callable, Sequence

from ftrl_stream.config import KafkaSettings, StreamSettings
from ftrl_stream.errors import FtrlError, SettingsError
from ftrl_stream.events import Texts
from ftrl_stream.formats.delimited import DELIMITERS, Delimited, Layout
from ftrl_stream.formats.malformed import undecodable

FRAME_BYTES = 5  # a zero, and the schema's ID
UNFRAMED = undecodable(
    "does not start with a zero byte and a schema's ID, as Schema Registry's serializers write them. "
    "Check the stream's format"
)

ToJson = Callable[[Sequence[bytes | None]], Texts]


class RegistryOutage(FtrlError):
    """A schema cannot be fetched just now. The records must be read again."""


def value_decoder(kafka: KafkaSettings, stream: StreamSettings) -> ToJson:
    """Raises `SettingsError`. What it returns may raise `RegistryOutage`."""
    form = stream.format or "json"
    subject = f'The topic "{stream.topic}" has format = "{form}"'
    if form == "json":
        return Texts.of
    if form == "json-schema":
        return _unframe
    if form == "parquet":
        raise SettingsError(f"{subject}, but only files can be Parquet.\nRemove that setting.")
    if form in DELIMITERS:
        if not stream.columns:
            raise SettingsError(f"{subject}, and a topic has no header.\nName its columns in `columns`.")
        delimiter = stream.delimiter or DELIMITERS[form]
        return Delimited(Layout(stream.columns, delimiter, decimal_comma=stream.decimal == ",")).records
    if "url" not in kafka.registry:
        raise SettingsError(f"{subject}, which needs a Schema Registry.\nSet kafka.registry.url.")
    try:
        from ftrl_stream.kafka.registry import RegistryValues

        return RegistryValues(kafka.registry, form).decode
    except ImportError as error:
        raise SettingsError(f"{subject}, but {error}.\nRun `pip install 'ftrl-stream[{form}]'`.") from None


def _unframe(values: Sequence[bytes | None]) -> Texts:
    """The body is JSON already, so its schema is not needed."""
    return Texts.of([value and (UNFRAMED if value[0] else value[FRAME_BYTES:]) for value in values])
