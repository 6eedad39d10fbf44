"""The three kinds of history that a replay learns from: topics, files to join, and labelled rows."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from ftrl_stream.config import FeatureSpec, Settings
from ftrl_stream.events import BEGINNING, Events
from ftrl_stream.formats.checkpoint import Place
from ftrl_stream.join.books import Books
from ftrl_stream.join.core import Join, Span
from ftrl_stream.kafka.clients import Cluster
from ftrl_stream.training.feeder import Feeder
from ftrl_stream.training.files import SortedStream, scan_files
from ftrl_stream.training.intake import Intake, joined_intakes
from ftrl_stream.training.learner import Drops
from ftrl_stream.training.topics import Topics


class Source(NamedTuple):
    """With no files, the topics."""

    impressions: Sequence[Path] = ()
    clicks: Sequence[Path] = ()
    labelled: Sequence[Path] = ()
    label_field: str = "click"
    span: Span = Span()


class History(Protocol):
    """Examples in learning order. The other members tell of them once they have all been taken."""

    spec: FeatureSpec
    intakes: Sequence[Intake]
    dropped: Drops
    place: Place | None

    def __iter__(self) -> Iterator[Events]: ...


def open_history(settings: Settings, source: Source, keep_ids: bool) -> History:
    kind = _Labelled if source.labelled else _Joined
    return kind(settings, source, keep_ids)


class _Joined:
    def __init__(self, settings: Settings, source: Source, keep_ids: bool) -> None:
        self._settings, self._source = settings, source
        self.spec = settings.feature_spec()
        self.intakes: Sequence[Intake] = joined_intakes(settings, keep_ids)
        self.dropped: Drops = {}
        self.place: Place | None = None

    def __iter__(self) -> Iterator[Events]:
        return self._from_files() if self._source.impressions else self._from_topics()

    def _from_files(self) -> Iterator[Events]:
        settings, source = self._settings, self._source
        impressions = SortedStream(scan_files(source.impressions, self.intakes[0]))
        clicks = SortedStream(scan_files(source.clicks, self.intakes[1]))
        join = Join(settings.join, source.span)
        with closing(Feeder(join, impressions, clicks)) as feeder:
            yield from feeder
        self.dropped = join.dropped()
        self.place = Place(settings.impressions, settings.clicks, settings.join, join.state(), positions=None)

    def _from_topics(self) -> Iterator[Events]:
        with (
            closing(Topics(Cluster(self._settings.kafka), self._settings.join, self.intakes)) as topics,
            closing(topics.replay(self._source.span)) as feeder,
        ):
            yield from feeder
            self.dropped, self.place = feeder.join.dropped(), feeder.place()


class _Labelled:
    def __init__(self, settings: Settings, source: Source, keep_ids: bool) -> None:
        self._source, self._books = source, Books()
        self.spec = settings.feature_spec(source.label_field)
        self.intakes: Sequence[Intake] = [
            Intake("impressions", settings.impressions, self.spec, source.label_field, keep_ids)
        ]
        self.dropped: Drops = {"impressions": self._books.dropped, "clicks": {}}
        self.place: Place | None = None

    def __iter__(self) -> Iterator[Events]:
        span, position = self._source.span, 0
        for events in scan_files(self._source.labelled, self.intakes[0]):
            if span != Span():
                times_ms = events.rows["time_ms"]
                events = events.take(
                    (times_ms >= span.start_ms) & (times_ms < span.until_ms) & (times_ms > BEGINNING)
                )
            kept = self._books.drop_rows(events.rows)
            examples = events if kept.all() else events.take(kept)
            _toss_coins(examples, position)
            position += len(examples)
            yield examples


def _toss_coins(examples: Events, first_position: int) -> None:
    """Rows without an ID are sampled by their position, mixed as in SplitMix64."""
    without_id = np.flatnonzero(examples.rows["id_hash"] == 0)
    mixed = (without_id + first_position + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    examples.rows["coin"][without_id] = mixed >> np.uint64(32)
