"""Keeps batches for later: in memory up to a bound, and beyond it in a temporary file."""

import os
import tempfile

import numpy as np

from ftrl_stream.events import Events

MEMORY_BYTES = 384 * 2**20

Ticket = Events | int  # the batch itself, or its place in the file


class Shelf:
    def __init__(self, memory_bytes: int = MEMORY_BYTES) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._free_bytes = memory_bytes

    def put(self, events: Events) -> Ticket:
        self._free_bytes -= events.size_bytes
        if self._free_bytes >= 0:
            return events
        place = self._file.seek(0, os.SEEK_END)
        for array in events.arrays:
            np.save(self._file, array)
        return place

    def get(self, ticket: Ticket) -> Events:
        if isinstance(ticket, Events):
            return ticket
        self._file.seek(ticket)
        return Events(*(np.load(self._file) for _ in range(4)))

    def close(self) -> None:
        self._file.close()
