"""Scores JSON objects with one model, through the kernel that hashed its examples."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, cast

import msgspec
import numba
import numpy as np

from ftrl_stream.config.settings import FeatureSpec
from ftrl_stream.events import Array, Reason, Texts
from ftrl_stream.features.rows import fill_rows
from ftrl_stream.features.scanner import NO_KEYS, NO_TIMESTAMPS, Scanner
from ftrl_stream.jit import kernel
from ftrl_stream.model.slots import probability_of, with_late_clicks, x_of
from ftrl_stream.model.snapshot import Snapshot
from ftrl_stream.serving.field_means import CROSS, Means
from ftrl_stream.serving.instances import CAUSES, InstanceError
from ftrl_stream.serving.weight_table import WeightTable


class WeightSource(Protocol):
    @property
    def bias(self) -> float: ...

    def look_up(self, hashes: Array, count: int, weights: Array) -> None: ...


class Scores(NamedTuple):
    probabilities: Array  # NaN for an instance that is refused
    refused: dict[int, Reason]  # by the instance's index
    missing: Array | None  # for each of the scorer's `fields`, how many instances lacked it; None if none did

    def check(self) -> None:
        """Raises `InstanceError` for the first instance that is refused."""
        for index, reason in self.refused.items():
            raise InstanceError(index, CAUSES[reason])


class Contribution(NamedTuple):
    token: str
    field: str
    weight: float
    x: float

    @property
    def logit(self) -> float:
        return self.weight * self.x


class Desk:
    """What one thread needs while it scores."""

    def __init__(self, spec: FeatureSpec, fields: tuple[str, ...]) -> None:
        self.scanner = Scanner(spec, expected=fields)
        self.weights = np.empty(len(self.scanner.output.hashes))
        self._start, self._end = np.zeros(1, np.int64), np.zeros(1, np.int64)
        # Looking at the types of so many arrays on every call takes longer than scoring an instance.
        sample = (self.scanner.work, NO_KEYS, NO_KEYS, NO_TIMESTAMPS, 0, self.scanner.output, False)
        self.fill_rows = cast(Any, fill_rows).compile(tuple(map(numba.typeof, sample)))

    def texts(self, instances: Sequence[bytes]) -> Texts:
        if len(instances) != 1:
            return Texts.of(instances)
        self._end[0] = len(instances[0])
        return Texts(np.frombuffer(instances[0], np.uint8), self._start, self._end)


@functools.lru_cache(maxsize=8)
def _idle_desks(_spec: bytes, _fields: tuple[str, ...]) -> list[Desk]:
    """Desks outlive a scorer, so that a new version does not start with cold ones."""
    return []


class Scorer:
    """Any number of threads may use one scorer. `weights` stands in for the snapshot's, if it is given."""

    def __init__(self, snapshot: Snapshot, weights: WeightSource | None = None) -> None:
        self._spec, self._signed = snapshot.spec, snapshot.spec.features.signed
        self._weights = weights or WeightTable(snapshot.weights, snapshot.spec.features.bits)
        self._field_means, self._late_share = snapshot.field_means, snapshot.late_share
        self.fields, self._sides, self._shares = Means.of(snapshot.field_means)
        self._idle = _idle_desks(msgspec.json.encode(self._spec), self.fields)

    def score(self, instances: Sequence[bytes], context: bytes | None = None) -> Scores:
        """The context's fields join every instance that lacks them. A bad one raises `InstanceError`."""
        desk = self._take_desk()
        try:
            return self._score(desk, instances, context)
        finally:
            self._idle.append(desk)

    def explain(self, instance: bytes, context: bytes | None = None) -> list[Contribution]:
        """The bias, tokens, means of missing fields and late clicks. Their logits add up to the instance's.

        Raises `InstanceError`.
        """
        desk = self._take_desk()
        try:
            scores = self._score(desk, [instance], context)
            scores.check()
            parts = [
                Contribution("(bias)", "(bias)", self._weights.bias, 1.0),
                *token_contributions(desk.scanner, desk.scanner.output.rows[0], self._weights, self._signed),
                *self._mean_contributions(set(self.missing_fields(scores.missing))),
            ]
            if self._late_share:
                p = scores.probabilities.item()
                rest = math.log(p / (1 - p)) - sum(part.logit for part in parts)
                parts.append(Contribution("(late clicks)", "(late clicks)", rest, 1.0))
            return parts
        finally:
            self._idle.append(desk)

    def missing_fields(self, missing: Array | None) -> dict[str, int]:
        counts = () if missing is None else missing.tolist()
        return {field: count for field, count in zip(self.fields, counts, strict=False) if count}

    def _mean_contributions(self, missing: set[str]) -> list[Contribution]:
        return [
            Contribution(f"(mean of {(shown := name.replace(CROSS, ' x '))})", shown, mean, 1.0)
            for name, mean in self._field_means.items()
            if missing.intersection(name.split(CROSS))
        ]

    def _take_desk(self) -> Desk:
        try:
            return self._idle.pop()
        except IndexError:
            return Desk(self._spec, self.fields)

    def _score(self, desk: Desk, instances: Sequence[bytes], context: bytes | None) -> Scores:
        has_context = context is not None
        texts = desk.texts(instances if context is None else [context, *instances])
        work, output, fill = desk.scanner.work, desk.scanner.output, desk.fill_rows
        probabilities, missing = np.empty(len(instances)), np.zeros(len(self.fields), np.int64)
        refused: dict[int, Reason] = {}
        done = scored = lacking = 0
        while scored < len(instances):
            done, rows, tokens, _ = fill(work, texts, NO_KEYS, NO_TIMESTAMPS, done, output, has_context)
            if done < 0:
                raise InstanceError(None, CAUSES[Reason(-done)])
            self._weights.look_up(output.hashes, tokens, desk.weights)
            bad, lacked = _add_up(
                (output.rows, output.hashes, output.values, desk.weights, output.present),
                (self._weights.bias, self._signed, self._sides, self._shares),
                (probabilities, missing, scored, rows),
            )
            if bad:
                reasons = output.rows["reason"][:rows].tolist()
                refused |= {index: Reason(reason) for index, reason in enumerate(reasons, scored) if reason}
            scored += rows
            lacking += lacked
        if self._late_share:
            probabilities = with_late_clicks(probabilities, self._late_share)
        return Scores(probabilities, refused, missing if lacking else None)


def token_contributions(
    scanner: Scanner, row: Array, weights: WeightSource, signed: bool
) -> list[Contribution]:
    """Those of the last event that `scanner` hashed, whose row is `row`."""
    span = slice(row["token_start"], row["token_end"])
    hashes, values = scanner.output.hashes[span], scanner.output.values[span]
    found = np.empty(len(hashes))
    weights.look_up(hashes, len(hashes), found)
    xs = np.where(signed & (hashes < 0), -1.0, 1.0) * (values if len(values) else 1.0)
    tokens = zip(scanner.last_tokens(len(hashes)), found.tolist(), xs.tolist(), strict=True)
    return [Contribution(*token, weight, x) for token, weight, x in tokens]


@kernel
def _add_up(
    events: tuple[Array, Array, Array, Array, Array],
    model: tuple[float, bool, Array, Array],
    results: tuple[Array, Array, int, int],
) -> tuple[int, int]:
    """Returns how many instances are refused, and how many lack a field."""
    rows, hashes, values, weights, present = events
    bias, signed, sides, shares = model
    probabilities, missing, first, count = results
    refused = lacking = 0
    for index in range(count):
        row = rows[index]
        if row["reason"]:
            probabilities[first + index] = np.nan
            refused += 1
            continue
        logit = bias
        for token in range(row["token_start"], row["token_end"]):
            logit += weights[token] * x_of(hashes, values, token, signed)
        has, absent = present[index], 0
        for field in range(len(has)):
            missing[field] += not has[field]
            absent += not has[field]
        if absent:
            lacking += 1
            for share in range(len(shares)):
                if not (has[sides[share, 0]] and has[sides[share, 1]]):
                    logit += shares[share]
        probabilities[first + index] = probability_of(logit)
    return refused, lacking
