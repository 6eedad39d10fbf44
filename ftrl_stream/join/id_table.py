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
    """Open addressing. Nothing is deleted by itself: old entries are swept out when it fills up."""

    def __init__(self) -> None:
        self.entries = _empty(1024)
        self._used = 0

    def reserve(self, count: int, keep_from: int = BEGINNING) -> None:
        """Make room for `count` more entries. Those with a value below `keep_from` may go."""
        if self._used + count > _FULLEST * len(self.entries):
            old = self.entries
            self._used = int(np.count_nonzero(old["value"] >= keep_from))
            size = max(int(_ROOM * (self._used + count)), 1024)
            # Under steady traffic the table keeps its memory: fresh pages cost more than the sweep does.
            if not 0.25 < size / len(old) < 1.4:
                self.entries = _empty(size)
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
    """`new` may be `old`. Starting at a gap, no entry is then put back behind one that is yet to go."""
    index = 0
    while old[index]["value"] != EMPTY:
        index += 1
    for _ in range(len(old)):
        index = index + 1 if index + 1 < len(old) else 0
        id_hash, value = old[index]["id_hash"], old[index]["value"]
        old[index]["value"] = EMPTY
        if value >= keep_from:
            entry = new[_find(new, id_hash)]
            entry["id_hash"], entry["value"] = id_hash, value
