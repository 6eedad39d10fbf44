"""Splits a stream of JSON lines into batches of messages."""

import codecs
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from ftrl_stream.events import Array, Messages, Texts
from ftrl_stream.features.limits import MAX_MESSAGE_BYTES
from ftrl_stream.jit import kernel

_BLOCK_BYTES = 4 * 2**20


def read_lines(file: BinaryIO) -> Iterator[Messages]:
    """Blank lines are passed over. Of a line past the size limit, only enough is kept to refuse it."""
    block = file.read(_BLOCK_BYTES).removeprefix(codecs.BOM_UTF8)
    while block:
        rest = file.readline(MAX_MESSAGE_BYTES + 1)
        block += rest
        while rest and not rest.endswith(b"\n"):
            rest = file.readline(_BLOCK_BYTES)
        data = np.frombuffer(block, np.uint8)
        ends = np.append(np.flatnonzero(data == ord("\n")), len(data))
        starts = np.append(0, ends[:-1] + 1)
        filled = np.empty(len(ends), bool)
        _find_filled(data, starts, ends, filled)
        yield Messages(Texts(data, starts[filled], ends[filled]))
        block = file.read(_BLOCK_BYTES)


@kernel
def _find_filled(data: Array, starts: Array, ends: Array, filled: Array) -> None:
    for line in range(len(starts)):
        place = starts[line]
        while place < ends[line] and data[place] in (0x20, 0x09, 0x0D):
            place += 1
        filled[line] = place < ends[line]
