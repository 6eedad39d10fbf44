"""Trains on history, and leaves the result where it was asked for."""

from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from ftrl_stream.config import Settings
from ftrl_stream.errors import FtrlError
from ftrl_stream.events import Array, Events
from ftrl_stream.formats.checkpoint import save_checkpoint
from ftrl_stream.kafka.clients import Cluster
from ftrl_stream.kafka.election import Seat
from ftrl_stream.kafka.topics import prepare_topics
from ftrl_stream.training.ahead import map_ahead
from ftrl_stream.training.history import History, Source, open_history
from ftrl_stream.training.learner import Learner, Summary
from ftrl_stream.training.publishing import finish_snapshot


class Outputs(NamedTuple):
    save: Path | None = None
    labels_out: Path | None = None
    publish: bool = False


def replay(settings: Settings, source: Source, outputs: Outputs) -> Summary:
    """Raises `FtrlError` if nothing could be learned, or no example had a click."""
    history = open_history(settings, source, keep_ids=outputs.labels_out is not None)
    learner = Learner(history.spec, settings.model)
    with ExitStack() as stack:
        seat = _take_seat(settings, stack) if outputs.publish else None
        if outputs.labels_out:
            learner.observers.append(
                partial(_write_labels, stack.enter_context(outputs.labels_out.open("wb")))
            )
        for _ in map_ahead(learner.learn, history, workers=1):
            if seat:
                seat.confirm()
        summary = learner.summary(history.dropped)
        _require_positives(summary, history)
        if outputs.save or seat:
            checkpoint = learner.checkpoint(history.place)
            snapshot = finish_snapshot(checkpoint, settings, history.intakes[0].recent)
            if outputs.save:
                save_checkpoint(outputs.save, checkpoint)
            if seat:
                seat.snapshots.publish(snapshot, full=True)
    return summary


def _take_seat(settings: Settings, stack: ExitStack) -> Seat:
    cluster = Cluster(settings.kafka)
    prepare_topics(cluster, settings.model.name)
    seat = stack.enter_context(closing(Seat(cluster, settings.model.name)))
    seat.take_or_refuse()
    return seat


def _require_positives(summary: Summary, history: History) -> None:
    if summary.positives:
        return
    if complaints := [complaint for intake in history.intakes if (complaint := intake.complaint())]:
        raise FtrlError("\n".join(complaints))
    dropped = f"Dropped: {msgspec.json.encode(summary.dropped).decode()}."
    if not summary.examples:
        raise FtrlError(f"There was nothing to learn. {dropped}\nCheck the input, --from and --until.")
    causes = (
        "Check that there are clicks in this range, that clicks.id_field holds the impressions' IDs, that "
        "both streams' times are in the same zone, and that join.window covers the clicks' delays."
    )
    raise FtrlError(
        f"None of the {summary.examples:,} examples is positive: no click, so no model. {dropped}\n"
        + (causes if history.place else "Check --label-field.")
    )


def _write_labels(file: BinaryIO, examples: Events, probabilities: Array) -> None:
    ids = [parts if len(parts) > 1 else parts[0] or None for parts in examples.id_parts()]
    lines = map(_Label, ids, examples.rows["label"].tolist(), probabilities.tolist())
    file.write(msgspec.json.Encoder().encode_lines(lines))


class _Label(msgspec.Struct, gc=False):
    id: str | list[str] | None
    label: int
    probability: float
