"""FTRL-Proximal: Algorithm 1 of McMahan et al. 2013, "Ad Click Prediction: a View from the Trenches"."""

import hashlib
import math

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ftrl_stream.config import FeatureSettings, ModelSettings
from ftrl_stream.events import Array, Events
from ftrl_stream.jit import inline, kernel, prefetch
from ftrl_stream.model.slots import probability_of, slot_of, x_of
from ftrl_stream.model.snapshot import Weights

# alpha, beta, l1, l2 and the weight of a negative. A plain tuple is the quickest to hand to a kernel.
Rule = tuple[float, float, float, float, float]

_PREFETCH_EXAMPLES = 2


class FtrlState(Struct):
    """z and n of every slot that has learned something, by rising slot."""

    slots: NDArray[np.uint32]
    z: NDArray[np.float64]
    n: NDArray[np.float64]

    def digest(self) -> str:
        digest = hashlib.sha256()
        for column in (self.slots, self.z, self.n):
            digest.update(column.data)
        return digest.hexdigest()

    def weights(self, settings: ModelSettings) -> Weights:
        values = np.empty(len(self.slots), np.float32)
        _weights(self.z, self.n, _rule(settings), values)
        kept = np.flatnonzero(values)
        return Weights(self.slots.take(kept), values.take(kept))


class Ftrl:
    """Learns one example at a time, so how examples are split into batches changes nothing."""

    def __init__(self, settings: ModelSettings, features: FeatureSettings, state: FtrlState | None = None):
        self.settings = settings
        self._rule = _rule(settings)
        self._hashing = (features.bits, features.signed)
        # z and n of a slot share a cache line.
        self._table = np.zeros((2**features.bits + 1, 2))
        self._scratch = _scratch(tokens=255)
        if state is not None:
            self._table[state.slots, 0] = state.z
            self._table[state.slots, 1] = state.n

    def learn(self, examples: Events) -> NDArray[np.float64]:
        """Learn `examples` in order. Returns the probability that each was given before it was learned."""
        rows, probabilities = examples.rows, np.empty(len(examples.rows))
        batch = (rows, examples.hashes, examples.values, probabilities)
        done = 0
        while (done := _learn(self._table, self._rule, self._hashing, batch, self._scratch, done)) < len(
            rows
        ):
            self._scratch = _scratch(tokens=2 * int(rows["token_end"][done] - rows["token_start"][done]))
        return probabilities

    def state(self) -> FtrlState:
        """A copy that later learning leaves alone."""
        # Memory is only claimed for the part of these that gets written.
        size = len(self._table)
        slots, z, n = np.empty(size, np.uint32), np.empty(size), np.empty(size)
        count = _copy_used(self._table, slots, z, n)
        return FtrlState(slots[:count], z[:count], n[:count])

    def weights(self) -> Weights:
        return self.state().weights(self.settings)

    def digest(self) -> str:
        return self.state().digest()


def _rule(settings: ModelSettings) -> Rule:
    alpha, beta, l1, l2 = map(float, (settings.alpha, settings.beta, settings.l1, settings.l2))
    return alpha, beta, l1, l2, 1 / settings.keep_negatives


def _scratch(tokens: int) -> Array:
    """Room for one example and the bias. The odd length keeps the rows in different cache sets."""
    return np.empty((7, tokens + 9))


@inline
def _weight(z: float, root_n: float, rule: Rule) -> float:
    alpha, beta, l1, l2, _ = rule
    stiffness = (beta + root_n) / alpha + l2
    w = -(z - math.copysign(l1, z)) / stiffness
    # With beta = l2 = 0, a gradient whose square underflows leaves the stiffness at zero.
    return 0.0 if (abs(z) <= l1) | (stiffness == 0.0) else w


@inline
def _update(z: float, n: float, w: float, g: float, rule: Rule) -> tuple[float, float]:
    new_n = n + g * g
    return z + (g - (math.sqrt(new_n) - math.sqrt(n)) / rule[0] * w), new_n


@kernel
def _learn(
    table: Array,
    rule: Rule,
    hashing: tuple[int, bool],
    batch: tuple[Array, Array, Array, Array],
    scratch: Array,
    first: int,
) -> int:
    """Returns the index of the first example that `scratch` is too small for, or else their number.

    An example's z and n are gathered side by side, so that the roots and quotients run as vectors.
    """
    bits, signed = hashing
    rows, hashes, values, probabilities = batch
    slots, x, w = scratch[0].view(np.uint64), scratch[1], scratch[2]
    z, n, new_z, new_n = scratch[3], scratch[4], scratch[5], scratch[6]
    slots[0], x[0] = 1 << bits, 1.0
    for index in range(first, len(rows)):
        coming = rows[min(index + _PREFETCH_EXAMPLES, len(rows) - 1)]
        for token_hash in hashes[coming["token_start"] : coming["token_end"]]:
            prefetch(table, 2 * np.int64(slot_of(token_hash, bits)))

        row = rows[index]
        own_hashes = hashes[row["token_start"] : row["token_end"]]
        own_values = values[row["token_start"] : row["token_end"]]
        count = len(own_hashes) + 1
        if count > len(x):
            return index
        for token in range(count - 1):
            slots[token + 1] = slot_of(own_hashes[token], bits)
            x[token + 1] = x_of(own_hashes, own_values, token, signed)
        for k in range(count):
            z[k], n[k] = table[slots[k], 0], table[slots[k], 1]
        for k in range(count):
            w[k] = _weight(z[k], math.sqrt(n[k]), rule)
        logit = 0.0
        for k in range(count):
            logit += w[k] * x[k]
        p = probabilities[index] = probability_of(logit)

        error = p - 1.0 if row["label"] else rule[4] * p
        for k in range(count):
            new_z[k], new_n[k] = _update(z[k], n[k], w[k], error * x[k], rule)
        for k in range(count):
            cell = table[slots[k]]
            if cell[0] == z[k] and cell[1] == n[k]:
                cell[0], cell[1] = new_z[k], new_n[k]
            else:  # The slot occurs twice, and its second update builds on the first.
                cell[0], cell[1] = _update(cell[0], cell[1], w[k], error * x[k], rule)
    return len(rows)


@kernel
def _copy_used(table: Array, slots: Array, z: Array, n: Array) -> int:
    count = 0
    for slot in range(len(table)):
        slots[count], z[count], n[count] = slot, table[slot, 0], table[slot, 1]
        count += (table[slot, 0] != 0.0) | (table[slot, 1] != 0.0)
    return count


@kernel
def _weights(z: Array, n: Array, rule: Rule, values: Array) -> None:
    for index in range(len(z)):
        values[index] = _weight(z[index], math.sqrt(n[index]), rule)
