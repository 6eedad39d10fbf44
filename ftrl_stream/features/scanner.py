"""Turns JSON messages into hashed events."""

from datetime import datetime

import numpy as np

from ftrl_stream.config.settings import FeatureSpec, StreamSettings
from ftrl_stream.config.units import epoch_ms
from ftrl_stream.events import BEGINNING, ROW, Array, Events, Messages, Reason, Texts
from ftrl_stream.features.identity import STAMP_BYTES
from ftrl_stream.features.limits import MAX_ITEMS
from ftrl_stream.features.plan import has_values, make_workspace
from ftrl_stream.features.rows import ID_ROOM, TOKEN_ROOM, Output, fill_rows

_ROWS = 2**15 + MAX_ITEMS
_TOKENS = 2**21 + TOKEN_ROOM
_NO_KEYS = Texts.of([])
_NO_TIMESTAMPS = np.empty(0, np.int64)


class Scanner:
    """Validates and hashes messages without the GIL. Each thread needs a scanner of its own.

    Without `spec` there are no tokens. With `stream`, an event must have an ID and a time,
    unless `label_field` names its label. Raises `SettingsError`.
    """

    def __init__(
        self,
        spec: FeatureSpec | None,
        stream: StreamSettings | None = None,
        *,
        label_field: str | None = None,
        keep_ids: bool = False,
    ) -> None:
        self._work = make_workspace(spec, stream, label_field)
        in_text = stream and stream.time_field != "kafka:timestamp" and "%" in (stream.time_format or "")
        self._time_pattern = stream.time_format if stream and in_text else None
        self._needs_time = not label_field
        self._output = Output(
            rows=np.zeros(_ROWS, ROW),
            hashes=np.empty(_TOKENS, np.int32),
            values=np.empty(_TOKENS if has_values(spec) else 0),
            ids=np.empty(2 * ID_ROOM if keep_ids else 0, np.uint8),
            stamps=np.zeros((_ROWS, STAMP_BYTES if self._time_pattern else 0), np.uint8),
        )

    def scan(self, messages: Messages) -> Events:
        """A row for each message, or for each item of its exploded list. A dropped row has a `reason`."""
        texts, keys = _uniform(messages.values), _uniform(messages.keys or _NO_KEYS)
        timestamps_ms = _NO_TIMESTAMPS if messages.timestamps_ms is None else messages.timestamps_ms
        timestamps_ms = np.ascontiguousarray(timestamps_ms)
        output, parts, done = self._output, [], 0
        while True:
            done, rows, tokens, id_bytes = fill_rows(self._work, texts, keys, timestamps_ms, done, output)
            if self._time_pattern:
                self._read_stamps(output.rows[:rows], output.stamps[:rows], self._time_pattern)
            # NumPy copies records field by field, and bytes many times faster.
            copied_rows = output.rows[:rows].view(np.uint8).copy().view(ROW)
            hashes, values = output.hashes[:tokens].copy(), output.values[:tokens].copy()
            parts.append(Events(copied_rows, hashes, values, output.ids[:id_bytes].copy()))
            if done == len(texts.starts):
                return parts[0] if len(parts) == 1 else Events.concatenate(parts)

    def _read_stamps(self, rows: Array, stamps: Array, pattern: str) -> None:
        texts = stamps.view(f"S{STAMP_BYTES}").ravel().tolist()
        stamps[:] = 0
        times_ms = {text: _parse_stamp(text, pattern) for text in set(texts)}
        rows["time_ms"] = rows["turn_ms"] = [times_ms[text] for text in texts]
        if self._needs_time:
            timeless = (rows["time_ms"] == BEGINNING) & (rows["reason"] == Reason.NONE)
            rows["reason"][timeless] = Reason.BAD_TIME
            rows["token_end"][timeless] = rows["token_start"][timeless]


def field_names(message: bytes) -> list[str]:
    """The dotted names of a message's values, up to where it is malformed."""
    scanner = Scanner(None)
    scanner.scan(Messages(Texts.of([message])))
    text, leaves = scanner._work.text, scanner._work.leaves
    spans = leaves[leaves["value"] > 0][["start", "value"]].tolist()
    return list(dict.fromkeys(text[start : value - 1].tobytes().decode() for start, value in spans))


def _uniform(texts: Texts) -> Texts:
    """The same texts in the one layout that the kernel is compiled for. Another would compile it again."""
    data = texts.data.view()
    data.flags.writeable = False
    return Texts(data, np.ascontiguousarray(texts.starts), np.ascontiguousarray(texts.ends))


def _parse_stamp(text: bytes, pattern: str) -> int:
    try:
        return epoch_ms(datetime.strptime(text.decode(), pattern))
    except ValueError:
        return BEGINNING
