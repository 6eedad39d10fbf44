"""Snapshots as bytes, and the deltas between them. docs/formats.md gives the layout.

A delta is a `Snapshot` whose weights are only those that changed, with a zero for each that vanished.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from ftrl_stream.config import FeatureSpec
from ftrl_stream.errors import CorruptError, FtrlError
from ftrl_stream.formats.codec import Envelope, read_whole
from ftrl_stream.model.snapshot import Snapshot, Weights

SNAPSHOT = Envelope("snapshot", b"SNAP", 1)


class _Content(Struct):
    spec: FeatureSpec
    slot_steps: np.ndarray  # each slot less the one before it: small numbers, which compress well
    values: np.ndarray
    field_means: dict[str, float]
    examples: int
    last_example_ms: int | None
    late_share: Annotated[float, Meta(ge=0, lt=1)] = 0.0


def encode_snapshot(snapshot: Snapshot) -> bytes:
    spec, (slots, values), field_means, examples, last_ms, late_share = snapshot
    steps = np.diff(slots, prepend=np.uint32(0))
    return SNAPSHOT.pack(_Content(spec, steps, values, field_means, examples, last_ms, late_share))


def decode_snapshot(data: bytes) -> Snapshot:
    """Raises `CorruptError` for anything that the scoring kernel, which checks no bounds, could not trust."""
    content = SNAPSHOT.unpack(data, _Content)
    steps, values = content.slot_steps, content.values
    if steps.dtype != np.uint32 or values.dtype != np.float32 or len(steps) != len(values):
        raise CorruptError("The snapshot does not hold one float32 weight for each uint32 slot.")
    if not steps[1:].all() or steps.sum(dtype=np.uint64) > 2**content.spec.features.bits:
        raise CorruptError("The snapshot's slots repeat, or lie beyond its bits.")
    if not (np.isfinite(values).all() and np.isfinite(list(content.field_means.values())).all()):
        raise CorruptError("The snapshot holds numbers that are not finite.")
    weights = Weights(np.cumsum(steps, dtype=np.uint32), values)
    return Snapshot(
        content.spec,
        weights,
        content.field_means,
        content.examples,
        content.last_example_ms,
        content.late_share,
    )


def delta_between(old: Snapshot, new: Snapshot) -> Snapshot:
    before, after = old.weights, new.weights
    places = np.searchsorted(before.slots, after.slots)
    stayed = np.append(before.slots, np.uint32(2**32 - 1))[places] == after.slots
    changed = ~stayed | (np.append(before.values, np.float32(0))[places] != after.values)
    vanished = np.delete(before.slots, places[stayed])
    zeros = Weights(vanished, np.zeros(len(vanished), np.float32))
    return new._replace(weights=_overlay([zeros, Weights(after.slots[changed], after.values[changed])]))


def apply_deltas(base: Snapshot, deltas: Sequence[Snapshot]) -> Snapshot:
    """The model that `deltas`, oldest first, make of `base`."""
    if not deltas:
        return base
    if any(delta.spec != base.spec for delta in deltas):
        raise CorruptError("A delta has other feature settings than its parent.")
    slots, values = _overlay([part.weights for part in (base, *deltas)])
    nonzero = values != 0
    return deltas[-1]._replace(weights=Weights(slots[nonzero], values[nonzero]))


def _overlay(layers: Sequence[Weights]) -> Weights:
    """Every slot of any layer, with its value in the last layer that has it."""
    slots = np.concatenate([layer.slots for layer in layers])
    order = np.argsort(slots, kind="stable")
    slots = slots[order]
    is_last = np.ones(len(slots), np.bool_)
    is_last[:-1] = slots[:-1] != slots[1:]
    return Weights(slots[is_last], np.concatenate([layer.values for layer in layers])[order[is_last]])


def load_model(path: Path) -> Snapshot:
    """The model in a file from `snapshots export` or `replay --save`. Raises `FtrlError`."""
    # Imported here, as it brings the learner and the join, which a replica would wait for in vain.
    from ftrl_stream.formats.checkpoint import CHECKPOINT, decode_checkpoint

    data = read_whole(path)
    try:
        if CHECKPOINT.holds(data):
            return decode_checkpoint(data).snapshot()
        if SNAPSHOT.holds(data):
            return decode_snapshot(data)
        raise CorruptError("This is not a model. Make one with `replay --save` or `snapshots export`.")
    except FtrlError as error:
        raise type(error)(f"{path}: {error}") from None
