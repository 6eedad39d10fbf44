"""Finds the weights of tokens, in memory that grows with the non-zero weights and not with `bits`."""

import numpy as np

from ftrl_stream.events import Array
from ftrl_stream.jit import inline, kernel
from ftrl_stream.model.slots import slot_of
from ftrl_stream.model.snapshot import Weights

# `key` is the slot plus one, so that zeroed memory is an empty table.
_ENTRY = np.dtype([("key", np.uint32), ("weight", np.float32)])
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


class WeightTable:
    """Never changes, so any number of threads may read it."""

    def __init__(self, weights: Weights, bits: int) -> None:
        slots, values = weights
        self._bits = bits
        has_bias = len(slots) > 0 and slots[-1] == 2**bits
        self.bias = float(values[-1]) if has_bias else 0.0
        self._entries = np.zeros(2 ** max((2 * len(slots)).bit_length(), 16), _ENTRY)
        _fill(self._entries, slots, values)

    def look_up(self, hashes: Array, count: int, weights: Array) -> None:
        """Write the weights of the first `count` tokens."""
        _look_up(self._entries, self._bits, hashes, count, weights)


@inline
def _place(entries: Array, key: np.uint64) -> np.uint64:
    mask = np.uint64(len(entries) - 1)
    place = key * _SPREAD >> np.uint64(32) & mask
    while (entries[place]["key"] != key) & (entries[place]["key"] != 0):
        place = place + np.uint64(1) & mask
    return place


@kernel
def _fill(entries: Array, slots: Array, values: Array) -> None:
    for index in range(len(slots)):
        key = np.uint64(slots[index] + 1)
        entry = entries[_place(entries, key)]
        entry["key"], entry["weight"] = key, values[index]


@kernel
def _look_up(entries: Array, bits: int, hashes: Array, count: int, weights: Array) -> None:
    for token in range(count):
        weights[token] = entries[_place(entries, slot_of(hashes[token], bits) + np.uint64(1))]["weight"]
