"""Remembers the IDs of one `lateness`, to tell duplicates."""

from collections import deque

import numpy as np
from msgspec import Struct

from ftrl_stream.events import BEGINNING, ROW, Array, Reason
from ftrl_stream.jit import kernel
from ftrl_stream.join.id_table import EMPTY, IdTable, place_of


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
        self._repeats: deque[Array] = deque()
        if repeats is not None and len(repeats.id_hashes):
            rows = np.zeros(len(repeats.id_hashes), ROW)
            rows["id_hash"], rows["turn_ms"] = repeats.id_hashes, repeats.learned_ms
            self.recall(rows)
            rows["turn_ms"] = repeats.repeated_ms
            self._repeats.append(rows)

    def recall(self, rows: Array) -> None:
        """Remember impressions that were decided before a restart, in any order."""
        self._learned_ms.reserve(len(rows))
        _recall(self._learned_ms.entries, rows)

    def drop_duplicates(self, rows: Array, frontier_ms: int) -> None:
        """`rows` are in learning order. All impressions before `frontier_ms` have been seen already."""
        forget_ms = frontier_ms - self._lateness_ms
        self._learned_ms.reserve(len(rows), keep_from=max(forget_ms, BEGINNING))
        repeated = np.zeros(len(rows), bool)
        _drop_duplicates(self._learned_ms.entries, rows, self._lateness_ms, repeated)
        if repeated.any():
            self._repeats.append(rows.compress(repeated))
        while self._repeats and self._repeats[0]["turn_ms"][-1] < forget_ms:
            self._repeats.popleft()

    def repeats(self) -> Repeats:
        rows = np.concatenate([np.empty(0, ROW), *self._repeats])
        learned_ms = np.empty(len(rows), np.int64)
        _look_up(self._learned_ms.entries, rows, learned_ms)
        # An ID that the table has let go of was learned too long ago to make anything a duplicate.
        return Repeats(rows["id_hash"].copy(), rows["turn_ms"].copy(), np.maximum(learned_ms, BEGINNING))


@kernel
def _drop_duplicates(entries: Array, rows: Array, lateness_ms: int, repeated: Array) -> None:
    for index in range(len(rows)):
        row = rows[index]
        if row["reason"]:
            continue
        entry = entries[place_of(entries, rows, index)]
        if row["turn_ms"] - entry["value"] <= lateness_ms:
            row["reason"] = Reason.DUPLICATE.value
            repeated[index] = row["turn_ms"] != entry["value"]
        else:
            entry["id_hash"], entry["value"] = row["id_hash"], row["turn_ms"]


@kernel
def _recall(entries: Array, rows: Array) -> None:
    for index in range(len(rows)):
        entry = entries[place_of(entries, rows, index)]
        if entry["value"] == EMPTY:
            entry["id_hash"], entry["value"] = rows[index]["id_hash"], rows[index]["turn_ms"]


@kernel
def _look_up(entries: Array, rows: Array, values: Array) -> None:
    for index in range(len(rows)):
        values[index] = entries[place_of(entries, rows, index)]["value"]
