"""FTRL-Proximal: Algorithm 1 of McMahan et al. 2013, "Ad Click Prediction: a View from the Trenches".

Two additions, both off by default, keep a model good for months: `min_rate` and `expire_after`.
"""

import hashlib
import math

import numpy as np
from msgspec import Struct, field
from numpy import uint64
from numpy.typing import NDArray

from ftrl_stream.config import FeatureSettings, ModelSettings
from ftrl_stream.events import Array, Events
from ftrl_stream.features.limits import MAX_TOKENS
from ftrl_stream.jit import inline, kernel, prefetch
from ftrl_stream.model.slots import probability_of, slot_of, x_of
from ftrl_stream.model.snapshot import Weights
from ftrl_stream.model.table import Table

# alpha, beta, l1, l2, the weight of a negative, and the n at which the rate is down to `min_rate`.
# A plain tuple is the quickest to hand to a kernel.
Rule = tuple[float, float, float, float, float, float]

_PREFETCH_EXAMPLES = 2
_ONE, _LANES = uint64(1), uint64(8)

# Room for one example and the bias. In one record, the compiler can see that the columns do not overlap.
_COLUMNS = ("x", "w", "root_n", "z", "n", "new_z", "new_n")
_LENGTH = MAX_TOKENS + 72  # which keeps the columns in different cache sets
_ROOM = np.dtype([("places", np.uint64, _LENGTH), *((name, np.float64, _LENGTH) for name in _COLUMNS)])


class FtrlState(Struct):
    """z and n of every slot that has learned something, by rising slot."""

    slots: NDArray[np.uint32]
    z: NDArray[np.float64]
    n: NDArray[np.float64]
    most_n: float = math.inf  # where `min_rate` has held n
    # With `expire_after`: the slots that were not seen since the last sweep, and the examples since then.
    idle: NDArray[np.bool_] = field(default_factory=lambda: np.empty(0, np.bool_))
    unswept_examples: int = 0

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
        self._scratch = np.zeros(1, _ROOM)
        state = state or FtrlState(np.empty(0, np.uint32), np.empty(0), np.empty(0))
        z, n = state.z, state.n
        if len(z) and self._rule[5] < state.most_n:
            z, n = z.copy(), n.copy()
            _raise_rates(z, n, self._rule)
        if settings.expire_after and len(state.idle):
            n = np.where(state.idle, -n, n)
        self._table = Table(features.bits, state.slots, z, n)
        self._unswept_examples = state.unswept_examples if settings.expire_after else 0

    def learn(self, examples: Events) -> NDArray[np.float64]:
        """Learn `examples` in order. Returns the probability that each was given before it was learned."""
        probabilities, period = np.empty(len(examples)), self.settings.expire_after
        rest = probabilities
        # A period that was shortened at a restart may be over already.
        while period and (due := max(period - self._unswept_examples, 0)) <= len(examples):
            self._learn(examples.take(slice(due)), rest)
            self._table.sweep()
            examples, rest, self._unswept_examples = examples.take(slice(due, None)), rest[due:], 0
        self._learn(examples, rest)
        self._unswept_examples += len(examples) if period else 0
        return probabilities

    def look_up(self, hashes: Array, count: int, weights: Array) -> float:
        """Write the weights of the first `count` tokens as they are now. Returns the bias."""
        return _look_up(self._table.cells, self._rule, self._hashing[0], hashes, count, weights)

    def state(self, transient: bool = False) -> FtrlState:
        """A copy that later learning leaves alone. A `transient` one is quicker, and lasts until the next."""
        state = FtrlState(
            *self._table.read(transient), self._rule[5], unswept_examples=self._unswept_examples
        )
        if self.settings.expire_after:
            state.idle = np.signbit(state.n)
            np.abs(state.n, out=state.n)
        return state

    def weights(self) -> Weights:
        return self.state().weights(self.settings)

    def digest(self) -> str:
        return self.state().digest()

    def _learn(self, examples: Events, probabilities: Array) -> None:
        self._table.prepare(examples)
        batch = (examples.rows, examples.hashes, examples.values, probabilities)
        _learn(self._table.cells.ravel(), self._rule, self._hashing, batch, self._scratch)


def _rule(settings: ModelSettings) -> Rule:
    alpha, beta, l1, l2 = map(float, (settings.alpha, settings.beta, settings.l1, settings.l2))
    # The rate is alpha / (beta + sqrt(n)).
    root_n = max(alpha / settings.min_rate - beta, 0.0) if settings.min_rate else math.inf
    return alpha, beta, l1, l2, 1 / settings.keep_negatives, root_n * root_n


@inline
def _weight(z: float, root_n: float, rule: Rule) -> float:
    alpha, beta, l1, l2, _, _ = rule
    stiffness = (beta + root_n) / alpha + l2
    w = -(z - math.copysign(l1, z)) / stiffness
    # With beta = l2 = 0, a gradient whose square underflows leaves the stiffness at zero.
    return 0.0 if (abs(z) <= l1) | (stiffness == 0.0) else w


@inline
def _grown(n: float, g: float, x: float, rule: Rule) -> float:
    grown, most = n + g * g, max(n, rule[5])
    # A rate that is safe for x = 1 would make the weight of a large numeric value swing ever wider.
    return most if (grown > most) & (abs(x) <= 1.0) else grown


@inline
def _shift(root_n: float, new_n: float, w: float, rule: Rule) -> float:
    """What z must lose for the weight to stay at `w` when n changes."""
    return (math.sqrt(new_n) - root_n) / rule[0] * w


@kernel
def _learn(
    cells: Array,
    rule: Rule,
    hashing: tuple[int, bool],
    batch: tuple[Array, Array, Array, Array],
    scratch: Array,
) -> None:
    """An example's z and n are gathered side by side, so that the roots and quotients run as vectors.

    `cells` is flat. Indexes are unsigned, or each would be tested for a minus sign.
    """
    bits, signed = hashing
    rows, hashes, values, probabilities = batch
    room = scratch[0]
    places, x, w, root_n = room["places"], room["x"], room["w"], room["root_n"]
    z, n, new_z, new_n = room["z"], room["n"], room["new_z"], room["new_n"]
    places[0], x[0] = 2 << bits, 1.0
    for index in range(len(rows)):
        row = rows[index]
        first, count = uint64(row["token_start"]), uint64(row["token_end"] - row["token_start"] + 1)
        if count > uint64(MAX_TOKENS + 1):
            raise ValueError("An example has more tokens than the scanner ever makes.")
        for k in range(_ONE, count):
            places[k] = slot_of(hashes[first + k - _ONE], bits) << _ONE
            x[k] = x_of(hashes, values, first + k - _ONE, signed)
        for k in range(count):
            z[k], n[k] = cells[places[k]], cells[places[k] + _ONE]
        # The spare lanes work on stale numbers, which is quicker than finishing a loop one by one.
        whole_vectors = count + _LANES - _ONE & ~(_LANES - _ONE)
        for k in range(whole_vectors):
            root_n[k] = math.sqrt(abs(n[k]))
            w[k] = _weight(z[k], root_n[k], rule)
        logit = 0.0
        for k in range(count):
            logit += w[k] * x[k]
        # Here the processor has little to do but wait for the sum.
        coming = rows[min(index + _PREFETCH_EXAMPLES, len(rows) - 1)]
        for token in range(uint64(coming["token_start"]), uint64(coming["token_end"])):
            prefetch(cells, slot_of(hashes[token], bits) << _ONE)
        p = probabilities[index] = probability_of(logit)

        error = p - 1.0 if row["label"] else rule[4] * p
        for k in range(whole_vectors):
            new_n[k] = _grown(abs(n[k]), error * x[k], x[k], rule)
            new_z[k] = z[k] + (error * x[k] - _shift(root_n[k], new_n[k], w[k], rule))
        for k in range(count):
            at_z, at_n = places[k], places[k] + _ONE
            if cells[at_z] == z[k] and cells[at_n] == n[k]:
                cells[at_z], cells[at_n] = new_z[k], new_n[k]
            else:  # The slot occurs twice, and its second update builds on the first.
                grown = _grown(cells[at_n], error * x[k], x[k], rule)
                cells[at_z] += error * x[k] - _shift(math.sqrt(cells[at_n]), grown, w[k], rule)
                cells[at_n] = grown


@kernel
def _look_up(cells: Array, rule: Rule, bits: int, hashes: Array, count: int, weights: Array) -> float:
    for token in range(count):
        cell = cells[slot_of(hashes[token], bits)]
        weights[token] = _weight(cell[0], math.sqrt(abs(cell[1])), rule)
    return _weight(cells[1 << bits, 0], math.sqrt(abs(cells[1 << bits, 1])), rule)


@kernel
def _raise_rates(z: Array, n: Array, rule: Rule) -> None:
    """Bring a model that was learned with lower rates up to `min_rate`. No weight moves."""
    for index in range(len(z)):
        if n[index] > rule[5]:
            root_n = math.sqrt(n[index])
            z[index] -= _shift(root_n, rule[5], _weight(z[index], root_n, rule), rule)
            n[index] = rule[5]


@kernel
def _weights(z: Array, n: Array, rule: Rule, values: Array) -> None:
    for index in range(len(z)):
        values[index] = _weight(z[index], math.sqrt(n[index]), rule)
