"""Publishes snapshots and checkpoints from a thread of their own, so that learning waits only for a copy."""

import time
from functools import partial
from typing import NamedTuple

from ftrl_stream.config import Settings
from ftrl_stream.events import Messages
from ftrl_stream.formats.checkpoint import Checkpoint, encode_checkpoint
from ftrl_stream.kafka.election import Seat
from ftrl_stream.logs import log
from ftrl_stream.model.snapshot import Snapshot
from ftrl_stream.monitoring.status import PublishingStatus
from ftrl_stream.reading.ahead import Aside
from ftrl_stream.training.finishing import finish_snapshot
from ftrl_stream.training.gate import HINTS, objection_to


class Edition(NamedTuple):
    """A copy of the trainer's state, and what to do with it."""

    checkpoint: Checkpoint  # written only if it has a place
    recent: list[Messages]
    offsets: dict[tuple[str, int], int]
    with_snapshot: bool
    objection: str | None


class Publisher:
    def __init__(self, seat: Seat, settings: Settings, status: PublishingStatus) -> None:
        self._seat, self._settings, self._status = seat, settings, status
        self._publishing: Aside[None] = Aside("publisher")

    def is_free(self, wait_s: float = 0) -> bool:
        """Raises whatever the last publication raised, such as `Deposed`."""
        if is_done := self._publishing.is_done(wait_s):
            self._publishing.finish()
        return is_done

    def submit(self, edition: Edition) -> None:
        self._publishing.start(partial(self._publish, edition))

    def close(self) -> None:
        """Does not wait: a publication that is stuck in an outage ends only once the seat is closed."""
        self._publishing.close(wait=False)

    def _publish(self, edition: Edition) -> None:
        checkpoint, status = edition.checkpoint, self._status
        snapshot = finish_snapshot(checkpoint, self._settings, edition.recent)
        status.nonzero_weights, status.used_slots = len(snapshot.weights.slots), len(checkpoint.model.slots)
        if edition.with_snapshot:
            self._offer(snapshot, objection_to(snapshot.weights) or edition.objection)
        if checkpoint.place:
            payload, frontier_ms = encode_checkpoint(checkpoint), checkpoint.place.join.frontier_ms
            written = self._seat.checkpoints.write(payload, frontier_ms, edition.offsets)
            status.record("checkpoint", written.version, written.size_bytes, time.time())

    def _offer(self, snapshot: Snapshot, objection: str | None) -> None:
        status, was_withheld = self._status, self._status.withheld_for
        status.withheld_for = objection
        if objection:
            status.withheld[objection] += 1
            if objection != was_withheld:
                log.warning(
                    "snapshots are withheld; replicas keep what they have",
                    reason=objection,
                    hint=HINTS[objection],
                )
            return
        if was_withheld:
            log.info("snapshots are published again")
        sent = self._seat.snapshots.publish(snapshot, full=was_withheld is not None)
        status.record("full" if sent.is_full else "delta", sent.version, sent.size_bytes, time.time())
