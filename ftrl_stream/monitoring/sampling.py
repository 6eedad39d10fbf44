"""Sums by slice, from all positives and a sample of the rest. Scoring all would slow learning by half."""

import math
from typing import NamedTuple, Protocol

import numpy as np

from ftrl_stream.events import Array, Events
from ftrl_stream.jit import kernel
from ftrl_stream.model.slots import probability_of, x_of
from ftrl_stream.monitoring.slices import Lookup, find_lines


class Weigher(Protocol):
    """The weights of a model that no longer learns."""

    bias: float

    def look_up(self, hashes: Array, count: int, weights: Array) -> None: ...


class Sample(NamedTuple):
    """A batch's sampled examples, and how many a sampled negative and a sampled positive stand for."""

    examples: Events
    weights: tuple[float, float]

    def add_expected(self, weigher: Weigher, signed: bool, lookup: Lookup, sums: Array) -> None:
        """Add to each line the clicks that `weigher` expects, and the variance of those seen less these."""
        examples = self.examples
        token_weights = np.empty(len(examples.hashes))
        weigher.look_up(examples.hashes, len(token_weights), token_weights)
        tokens = (examples.hashes, examples.values, token_weights)
        _add_expected(examples.rows, tokens, (weigher.bias, signed), self.weights, lookup, sums)


def add_quality(
    examples: Events, probabilities: Array, shares: tuple[float, float], lookup: Lookup, sums: Array
) -> Sample:
    """Add the terms of `Sums` to each line. `shares` are those of negatives and of positives to sample."""
    chosen = np.empty(len(examples), np.int64)
    count = _add_quality((examples.rows, examples.hashes, probabilities), shares, lookup, sums, chosen)
    return Sample(Events.concatenate([examples.take(chosen[:count])]), (1 / shares[0], 1 / shares[1]))


@kernel
def _add_quality(
    batch: tuple[Array, Array, Array], shares: tuple[float, float], lookup: Lookup, sums: Array, chosen: Array
) -> int:
    rows, hashes, probabilities = batch
    known, lines = lookup
    count, is_sliced = 0, len(sums) > 1
    for index in range(len(rows)):
        row = rows[index]
        label = row["label"]
        is_chosen = row["coin"] < shares[label] * 2.0**32
        chosen[count] = index
        count += is_chosen
        if is_chosen | (label == 1):
            p, weight = probabilities[index], 1.0 if label else 1.0 / shares[0]
            loss = -math.log(p if label else 1.0 - p) if is_sliced else 0.0
            find_lines(known, hashes[row["token_start"] : row["token_end"]], lines)
            for line in lines:
                sums[line, 0] += weight
                sums[line, 1] += label
                sums[line, 2] += weight * loss
                sums[line, 3] += weight * p
    return count


@kernel
def _add_expected(
    rows: Array,
    tokens: tuple[Array, Array, Array],
    model: tuple[float, bool],
    weights: tuple[float, float],
    lookup: Lookup,
    sums: Array,
) -> None:
    hashes, values, token_weights = tokens
    known, lines = lookup
    for index in range(len(rows)):
        row = rows[index]
        logit, signed = model
        for token in range(np.int64(row["token_start"]), np.int64(row["token_end"])):
            logit += token_weights[token] * x_of(hashes, values, token, signed)
        p, weight = probability_of(logit), weights[row["label"]]
        find_lines(known, hashes[row["token_start"] : row["token_end"]], lines)
        for line in lines:
            sums[line, 0] += weight * p
            # The chance in whether it is clicked, and in whether it is sampled.
            sums[line, 1] += weight * p * (1.0 - p) + weight * (weight - 1.0) * p * p
