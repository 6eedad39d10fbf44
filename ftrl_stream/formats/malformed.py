"""Why a file or a record cannot be read."""

import msgspec

# UTF-8 never holds these bytes, so the scanner counts whatever starts with them as malformed.
_MARK = b"\xff\xf8"


class Unreadable(Exception):
    """A file is refused as a whole. The message goes on from the file's name, and ends with the fix."""


def undecodable(cause: str) -> bytes:
    """What takes the place of a record that gave no JSON. `cause` goes on from "The record"."""
    return _MARK + cause.encode()


def why_malformed(message: bytes, section: str) -> str:
    """Goes on from "The record", and gives the fix where there is a likely one."""
    if message.startswith(_MARK):
        return message.removeprefix(_MARK).decode(errors="replace")
    if message.startswith(b"\0") and len(message) > 5:
        return (
            "starts with a zero byte and a schema's ID, as Schema Registry's serializers write them. "
            f'Set {section}.format to "avro", "protobuf" or "json-schema", and kafka.registry.url'
        )
    try:
        text = message.decode()
        msgspec.json.decode(text, type=dict)
    except UnicodeDecodeError:
        return f'is not text in UTF-8. For files, set {section}.encoding, such as "cp1252"'
    except (msgspec.DecodeError, RecursionError) as error:
        if "{" not in text and any(delimiter in text for delimiter in ",;\t|"):
            return f'looks like delimited text. Set {section}.format to "csv" or "tsv"'
        return f"is no JSON object: {error}"
    return "is no JSON object"
