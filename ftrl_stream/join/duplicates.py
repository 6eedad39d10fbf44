"""Remembers the IDs of one `lateness`, to tell duplicates."""

from collections import deque

import numpy as np
from msgspec import Struct

from ftrl_stream.events import BEGINNING, ROW, Array, Reason
from ftrl_stream.jit import kernel
from ftrl_stream.join.id_table import EMPTY, Buckets, IdTable, find, look_ahead, store


class Repeats(Struct):
    """The IDs that came again later, and the turn at which each was learned.

    A restart rebuilds the memory by reading one `lateness` again. For these IDs alone
    that is not enough: the impression that was learned may lie further back.
    """

    id_hashes: Array
    repeated_ms: Array
    learned_ms: Array


class RecentIds:
    def __init__(self, lateness_ms: int, repeats: Repeats | None = None) -> None:
        self._lateness_ms = lateness_ms
        self._learned_ms = IdTable()
        # For each batch, the latest turn that it stored and how many. Their sum bounds the table's entries.
        self._batches: deque[tuple[int, int]] = deque()
        self._count = 0
        self._repeats: deque[Array] = deque()
        if repeats is not None and len(repeats.id_hashes):
            rows = np.zeros(len(repeats.id_hashes), ROW)
            rows["id_hash"], rows["turn_ms"] = repeats.id_hashes, repeats.learned_ms
            self.recall(rows)
            rows["turn_ms"] = repeats.repeated_ms
            self._repeats.append(rows)

    def recall(self, rows: Array) -> None:
        """Remember impressions that were decided before a restart, in any order."""
        self._learned_ms.reserve(self._count + len(rows))
        self._note(*_recall(self._learned_ms.buckets, rows))

    def drop_duplicates(self, rows: Array, frontier_ms: int) -> None:
        """`rows` are in learning order. All impressions before `frontier_ms` have been seen already."""
        forget_ms = frontier_ms - self._lateness_ms
        while self._batches and self._batches[0][0] < forget_ms:
            self._count -= self._batches.popleft()[1]
        self._learned_ms.reserve(self._count + len(rows), keep_from=forget_ms)
        repeated = np.zeros(len(rows), bool)
        self._note(*_drop_duplicates(self._learned_ms.buckets, rows, self._lateness_ms, repeated))
        if repeated.any():
            self._repeats.append(rows.compress(repeated))
        while self._repeats and self._repeats[0]["turn_ms"][-1] < forget_ms:
            self._repeats.popleft()

    def repeats(self) -> Repeats:
        rows = np.concatenate([np.empty(0, ROW), *self._repeats])
        learned_ms = np.empty(len(rows), np.int64)
        _look_up(self._learned_ms.buckets, rows, learned_ms)
        # An ID that the table has let go of was learned too long ago to make anything a duplicate.
        return Repeats(rows["id_hash"].copy(), rows["turn_ms"].copy(), np.maximum(learned_ms, BEGINNING))

    def _note(self, latest_ms: int, count: int) -> None:
        if count:
            self._batches.append((latest_ms, count))
            self._count += count


@kernel
def _drop_duplicates(learned: Buckets, rows: Array, lateness_ms: int, repeated: Array) -> tuple[int, int]:
    latest_ms, stored = BEGINNING, 0
    for index in range(len(rows)):
        row = rows[index]
        look_ahead(learned, rows, index)
        if row["reason"]:
            continue
        learned_ms = find(learned, row["id_hash"])
        if row["turn_ms"] - learned_ms <= lateness_ms:
            row["reason"] = Reason.DUPLICATE.value
            repeated[index] = row["turn_ms"] != learned_ms
        else:
            store(learned, row["id_hash"], row["turn_ms"])
            latest_ms, stored = row["turn_ms"], stored + 1
    return latest_ms, stored


@kernel
def _recall(learned: Buckets, rows: Array) -> tuple[int, int]:
    latest_ms, stored = BEGINNING, 0
    for index in range(len(rows)):
        row = rows[index]
        look_ahead(learned, rows, index)
        if find(learned, row["id_hash"]) == EMPTY:
            store(learned, row["id_hash"], row["turn_ms"])
            latest_ms, stored = max(latest_ms, row["turn_ms"]), stored + 1
    return latest_ms, stored


@kernel
def _look_up(learned: Buckets, rows: Array, values: Array) -> None:
    for index in range(len(rows)):
        values[index] = find(learned, rows[index]["id_hash"])
