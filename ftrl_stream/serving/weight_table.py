"""Finds the weights of tokens, with two bits for each slot beside the non-zero weights themselves."""

import numpy as np
from numpy import uint64

from ftrl_stream.events import Array
from ftrl_stream.features.memory import count_bits
from ftrl_stream.jit import direct, kernel
from ftrl_stream.model.slots import slot_of
from ftrl_stream.model.snapshot import Weights

_GROUP = uint64(32)
_NO_HASHES = np.empty(0, np.int32)


class WeightTable:
    """Never changes, so any number of threads may read it."""

    def __init__(self, weights: Weights, bits: int) -> None:
        slots, values = weights
        self._bits = bits
        self.bias = float(values[-1]) if len(slots) and slots[-1] == 2**bits else 0.0
        self._values = np.insert(values, 0, 0)
        # For each 32 slots: a bit for each that has a weight, and above those the place of the first weight.
        self._groups = np.zeros(2**bits // _GROUP + 1, np.uint64)
        _mark(self._groups, slots)
        self._look_up = direct(_look_up, self._groups, self._values, bits, _NO_HASHES, 0, np.empty(0))

    def look_up(self, hashes: Array, count: int, weights: Array) -> None:
        """Write the weights of the first `count` tokens. The arrays must be contiguous int32 and float64."""
        self._look_up(self._groups, self._values, self._bits, hashes, count, weights)


@kernel
def _mark(groups: Array, slots: Array) -> None:
    for index in range(len(slots)):
        group = uint64(slots[index]) // _GROUP
        if not groups[group]:
            groups[group] = uint64(index + 1) << _GROUP
        groups[group] |= uint64(1) << uint64(slots[index]) % _GROUP


@kernel
def _look_up(groups: Array, values: Array, bits: int, hashes: Array, count: int, weights: Array) -> None:
    for token in range(count):
        slot = slot_of(hashes[token], bits)
        group, bit = groups[slot // _GROUP], slot % _GROUP
        place = (group >> _GROUP) + count_bits(group & (uint64(1) << bit) - uint64(1))
        # A product and no branch, since whether a token has a weight cannot be foreseen.
        weights[token] = values[place * (group >> bit & uint64(1))]
