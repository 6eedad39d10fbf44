"""A hash table from an ID's hash to a number, for kernels. An ID's number only rises, and low ones lapse."""

from typing import NamedTuple

import numpy as np
from numpy import uint64

from ftrl_stream.events import BEGINNING, Array
from ftrl_stream.jit import inline, kernel, prefetch

EMPTY = BEGINNING - 1

# A bucket is two cache lines. The first has the IDs' hashes, and the second their numbers and then
# the highest number that found the bucket full and went on to the next.
_SLOTS, _LINE = 7, 8
_PASSED, _BUCKET = _LINE + _SLOTS, 2 * _LINE

_FEWEST_BUCKETS = 256
_FULLEST, _GROWN, _EMPTIEST = 4.5, 2.5, 0.5  # entries in a bucket, on average
_PREFETCH_ROWS = 16


class Buckets(NamedTuple):
    words: Array
    keep_from: int  # an entry with a lower number may be gone, and its slot is free


class IdTable:
    """Nothing is ever swept out, so under steady traffic the table neither pauses nor takes fresh memory."""

    def __init__(self) -> None:
        self.buckets = Buckets(_empty(_FEWEST_BUCKETS), BEGINNING)

    def reserve(self, count: int, keep_from: int = BEGINNING) -> None:
        """Make room for `count` entries in all. Kernels would search a full table for ever."""
        old = self.buckets = Buckets(self.buckets.words, max(keep_from, self.buckets.keep_from))
        size, wanted = len(old.words) // _BUCKET, max(int(count / _GROWN), _FEWEST_BUCKETS)
        if not _EMPTIEST <= count / size <= _FULLEST and wanted != size:
            self.buckets = old._replace(words=_empty(wanted))
            _move(old.words, self.buckets)


def _empty(buckets: int) -> Array:
    words = np.full(_BUCKET * (buckets + 1), EMPTY)
    first = -words.ctypes.data // words.itemsize % _BUCKET
    return words[first : first + _BUCKET * buckets]


@inline
def _home(words: Array, id_hash: uint64) -> uint64:
    # Examples of one millisecond come sorted by the hash's top bits, and would pile up under those.
    return ((id_hash & uint64(0xFFFFFFFF)) * uint64(len(words) // _BUCKET) >> uint64(32)) * uint64(_BUCKET)


@inline
def _next(words: Array, bucket: uint64) -> uint64:
    return bucket + uint64(_BUCKET) if bucket + uint64(_BUCKET) < uint64(len(words)) else uint64(0)


@inline
def _own_slot(words: Array, bucket: uint64, id_hash: uint64) -> uint64:
    """The place of the ID's number in a bucket, or 0. No branch depends on how full the bucket is."""
    place = uint64(0)
    for slot in range(_SLOTS):
        at = bucket + uint64(slot)
        place = at + uint64(_LINE) if uint64(words[at]) == id_hash else place
    return place


@inline
def look_ahead(buckets: Buckets, rows: Array, index: int) -> None:
    """Start loading the bucket of a row that will soon have its turn."""
    bucket = _home(buckets.words, rows[min(index + _PREFETCH_ROWS, len(rows) - 1)]["id_hash"])
    prefetch(buckets.words, bucket)
    prefetch(buckets.words, bucket + uint64(_LINE))


@inline
def find(buckets: Buckets, id_hash: uint64) -> int:
    """The ID's number, or EMPTY."""
    words, keep_from = buckets
    bucket = _home(words, id_hash)
    for _ in range(len(words) // _BUCKET):
        place = _own_slot(words, bucket, id_hash)
        if place:
            return int(words[place])
        if words[bucket + uint64(_PASSED)] < keep_from:
            break
        bucket = _next(words, bucket)
    return EMPTY


@inline
def store(buckets: Buckets, id_hash: uint64, number: int) -> None:
    """An older entry of the ID in a later bucket stays behind this one, and lapses first."""
    words, keep_from = buckets
    bucket = _home(words, id_hash)
    while True:
        place = _own_slot(words, bucket, id_hash)
        if place:
            words[place] = max(words[place], number)
            return
        for slot in range(_SLOTS):
            at = bucket + uint64(_LINE + slot)
            place = at if words[at] < keep_from else place
        if place:
            words[place - uint64(_LINE)], words[place] = id_hash, number
            return
        words[bucket + uint64(_PASSED)] = max(words[bucket + uint64(_PASSED)], number)
        bucket = _next(words, bucket)


@kernel
def _move(old: Array, new: Buckets) -> None:
    for bucket in range(0, len(old), _BUCKET):
        for at in range(bucket, bucket + _SLOTS):
            if old[at + _LINE] >= new.keep_from:
                store(new, uint64(old[at]), old[at + _LINE])
