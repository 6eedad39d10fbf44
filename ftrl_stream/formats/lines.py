"""Splits text into blocks of whole lines, and JSON lines into messages."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ftrl_stream.events import Array, Texts
from ftrl_stream.features.limits import MAX_MESSAGE_BYTES
from ftrl_stream.formats.malformed import Unreadable
from ftrl_stream.jit import kernel

_BLOCK_BYTES = 4 * 2**20
_DOCUMENT = re.compile(rb'\s*(\[\s*\{|\{\s*[\r\n]\s*")')


class Batch(NamedTuple):
    """JSON texts, and the line of its file on which each begins."""

    texts: Texts
    lines: Array


def whole_lines(read: Callable[[int], bytes]) -> Iterator[bytes]:
    """Blocks that end where a line does. Of a line past the size limit, only enough is kept to refuse it."""
    more, begun = read(_BLOCK_BYTES).removeprefix(codecs.BOM_UTF8), b""
    while more:
        # A carriage return at the very end may be the first half of a line's end.
        if cut := more.rfind(b"\n") + 1 or more.rfind(b"\r", 0, -1) + 1:
            yield begun + memoryview(more)[:cut]
            begun = more[cut:]
        else:
            begun = (begun + more)[: 2 * MAX_MESSAGE_BYTES]
        more = read(_BLOCK_BYTES)
    if begun:
        yield begun


def json_lines(blocks: Iterable[bytes]) -> Iterator[Batch]:
    """Blank lines are passed over. Raises `Unreadable` if the text is one JSON document."""
    line = 1
    for block in blocks:
        if line == 1 and _DOCUMENT.match(block):
            raise Unreadable(
                "is a JSON array or indented JSON, but each event must be one JSON object on one line.\n"
                "Convert it: `jq -c '.[]'` for an array, or else `jq -c .`"
            )
        data = np.frombuffer(block, np.uint8)
        ends = np.append(np.flatnonzero(data == ord("\n" if b"\n" in block else "\r")), len(data))
        starts = np.append(0, ends[:-1] + 1)
        filled = np.empty(len(ends), bool)
        _find_filled(data, starts, ends, filled)
        yield Batch(Texts(data, starts[filled], ends[filled]), np.flatnonzero(filled) + line)
        line += len(ends) - 1


@kernel
def _find_filled(data: Array, starts: Array, ends: Array, filled: Array) -> None:
    for line in range(len(starts)):
        place = starts[line]
        # Files that were joined with `cat` have their byte-order marks inside.
        if place + 2 < ends[line] and (data[place], data[place + 1], data[place + 2]) == (0xEF, 0xBB, 0xBF):
            place = starts[line] = place + 3
        while place < ends[line] and data[place] in (0x20, 0x09, 0x0D):
            place += 1
        filled[line] = place < ends[line]
