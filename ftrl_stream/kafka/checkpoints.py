"""Keeps checkpoints in Kafka. Their bytes are read one checkpoint at a time, and only when asked for."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing

from ftrl_stream.config.units import format_time
from ftrl_stream.errors import CorruptError, FtrlError
from ftrl_stream.kafka.clients import Cluster
from ftrl_stream.kafka.faults import StoppedError
from ftrl_stream.kafka.tail import Tail
from ftrl_stream.kafka.versions import Catalogue, Entry, Manifest, Publication, describe
from ftrl_stream.kafka.writing import Offsets, VersionWriter
from ftrl_stream.logs import log

KEPT_LAST = 3
KEPT_HOURS = 48
_HOUR_MS = 3_600_000
_STOP_AFTER_SILENCE_S = 3.0


def kept_versions(manifests: Sequence[Manifest]) -> set[int]:
    """Of checkpoints listed oldest first: the last three, and the first of each of the last 48 hours."""
    first_of_hour = {manifest.written_ms // _HOUR_MS: manifest for manifest in reversed(manifests)}
    oldest_hour = manifests[-1].written_ms // _HOUR_MS - KEPT_HOURS
    hourly = [manifest for hour, manifest in first_of_hour.items() if hour > oldest_hour]
    return {manifest.version for manifest in (*hourly, *manifests[-KEPT_LAST:])}


class CheckpointStore:
    """Both methods block, through outages too, until `while_waiting` or the writer raises `Deposed`."""

    def __init__(self, cluster: Cluster, writer: VersionWriter, while_waiting: Callable[[], None]) -> None:
        self._cluster = cluster
        self._writer = writer
        self._while_waiting = while_waiting

    def write(self, payload: bytes, frontier_ms: int, offsets: Offsets) -> Publication:
        """Commit a checkpoint together with the group's `offsets`, by topic and partition."""
        catalogue = self._writer.catalogue
        manifest = describe(catalogue.last_version + 1, payload, frontier_ms)
        kept = kept_versions([*catalogue.manifests().values(), manifest])
        obsolete = [entry for entry in catalogue.entries() if entry.number not in kept]
        return self._writer.append(Entry("version", manifest.version), manifest, payload, obsolete, offsets)

    def newest(self, before_ms: int | None = None) -> bytes | None:
        """The last whole checkpoint, or the last with a frontier up to `before_ms`.

        None if the topic has no checkpoint. Raises `FtrlError` if it has some and none will do.
        """
        writer = self._writer
        return newest_checkpoint(
            self._cluster, writer.topic, writer.catalogue, before_ms, self._while_waiting
        )


def newest_checkpoint(
    cluster: Cluster,
    topic: str,
    catalogue: Catalogue,
    before_ms: int | None,
    while_waiting: Callable[[], None] = lambda: None,
) -> bytes | None:
    if not catalogue.entries():
        return None
    for version in catalogue.versions_up_to(before_ms):
        try:
            return _read(cluster, topic, catalogue.entry(version), while_waiting)
        except CorruptError as error:
            log.warning("Passing over a damaged checkpoint", topic=topic, cause=str(error))
    frontiers_ms = sorted({manifest.event_ms or 0 for manifest in catalogue.manifests().values()})
    kept = ", ".join(map(format_time, frontiers_ms)) or "none"
    if before_ms is None:
        raise FtrlError(
            f'Every checkpoint in "{topic}" is damaged (kept: {kept}).\n'
            "Start again with `train --fresh`, or from a saved model with `train --init`."
        )
    raise FtrlError(
        f'"{topic}" has no whole checkpoint from {format_time(before_ms)} or before (kept: {kept}).\n'
        "Give a later time, or learn again from the topics with `train --fresh --from TIME`."
    )


def _read(cluster: Cluster, topic: str, entry: Entry, while_waiting: Callable[[], None]) -> bytes:
    with closing(Tail(cluster, topic, keeps_payloads=True, offset=entry.first_offset, hurried=True)) as tail:
        heard_s = time.monotonic()
        while entry.number not in tail.catalogue.manifests():
            if tail.caught_up:
                raise CorruptError(f"Version {entry.number} is no longer in the topic.")
            while_waiting()
            if tail.advance(0.05):
                heard_s = time.monotonic()
            elif cluster.stop.is_set() and time.monotonic() > heard_s + _STOP_AFTER_SILENCE_S:
                raise StoppedError
        return tail.catalogue.entry(entry.number).payload()
