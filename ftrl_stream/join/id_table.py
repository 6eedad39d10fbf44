"""A hash table from an ID's hash to a number, for kernels."""

import numpy as np

from ftrl_stream.events import BEGINNING, Array
from ftrl_stream.jit import inline, kernel, prefetch

ENTRY = np.dtype([("id_hash", np.uint64), ("value", np.int64)])
EMPTY = BEGINNING - 1

_FULLEST = 0.7
_ROOM = 2.5
_PREFETCH_ROWS = 16


class IdTable:
    """Open addressing. Nothing is ever deleted: old entries are left behind when the table is rebuilt."""

    def __init__(self) -> None:
        self.entries = _empty(1024)
        self._used = 0

    def reserve(self, count: int, keep_from: int = BEGINNING) -> None:
        """Make room for `count` more entries. Those with a value below `keep_from` may go."""
        if self._used + count > _FULLEST * len(self.entries):
            old = self.entries
            self._used = int(np.count_nonzero(old["value"] >= keep_from))
            self.entries = _empty(max(int(_ROOM * (self._used + count)), 1024))
            _move(old, self.entries, keep_from)
        self._used += count


def _empty(size: int) -> Array:
    entries = np.empty(size, ENTRY)
    entries["value"] = EMPTY
    return entries


@inline
def _home(entries: Array, id_hash: np.uint64) -> int:
    # Examples of one millisecond come sorted by the hash's top bits, and would pile up under those.
    return int(np.int64((id_hash & np.uint64(0xFFFFFFFF)) * np.uint64(len(entries)) >> np.uint64(32)))


@inline
def _find(entries: Array, id_hash: np.uint64) -> int:
    place = _home(entries, id_hash)
    while entries[place]["value"] != EMPTY and entries[place]["id_hash"] != id_hash:
        place = place + 1 if place + 1 < len(entries) else 0
    return place


@inline
def place_of(entries: Array, rows: Array, index: int) -> int:
    """Where the entry of `rows[index]` is, or the empty one where it belongs. Call it by rising index."""
    prefetch(entries, _home(entries, rows[min(index + _PREFETCH_ROWS, len(rows) - 1)]["id_hash"]))
    return _find(entries, rows[index]["id_hash"])


@kernel
def _move(old: Array, new: Array, keep_from: int) -> None:
    for index in range(len(old)):
        if old[index]["value"] >= keep_from:
            new[_find(new, old[index]["id_hash"])] = old[index]
