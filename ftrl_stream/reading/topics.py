"""Both input topics, joined: from their start, from a time, or from a checkpoint."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

from ftrl_stream.config import Settings
from ftrl_stream.config.units import format_time
from ftrl_stream.events import BEGINNING
from ftrl_stream.formats.checkpoint import Place, TopicPosition
from ftrl_stream.join.clock import Clock
from ftrl_stream.join.core import Join, Span
from ftrl_stream.join.gaps import CLICKS
from ftrl_stream.join.partitions import Partition
from ftrl_stream.join.trail import Position, lead_ms
from ftrl_stream.kafka.clients import Cluster
from ftrl_stream.kafka.log import TopicLog, look_period_s
from ftrl_stream.logs import log
from ftrl_stream.reading.blocks import Blocks
from ftrl_stream.reading.feeder import SPARE_RECORDS, Feeder
from ftrl_stream.reading.intake import Intake
from ftrl_stream.reading.resuming import PlaceLost, check_positions
from ftrl_stream.reading.seeking import Head, final_ends, go_back, head_of, offsets_before
from ftrl_stream.reading.topic_stream import ImpressionStream, Reading, Reject, TopicStream

Positions = Sequence[Mapping[int, Position]]

# Where a search has skipped to. With a clock that is not set, the first bad records would be counted.
_BEFORE_THE_SPAN = Clock(BEGINNING // 2)


class TopicFeeder(Feeder):
    """A feeder that can say where it stands. Pairs hold the impressions first, then the clicks."""

    def __init__(
        self, join: Join, readings: Sequence[Reading], positions: Positions, spare: int = SPARE_RECORDS
    ) -> None:
        partitions = [
            {number: Partition(at.offset, at.clock, at.counted_offset) for number, at in stream.items()}
            for stream in positions
        ]
        self._topics = ImpressionStream(readings[0], partitions[0]), TopicStream(readings[1], partitions[1])
        self._readings = readings
        self.intakes = [reading.intake for reading in readings]
        super().__init__(join, *self._topics, spare)
        join.recall(self._topics[0].restore_early(positions[0]))

    def place(self, settings: Settings) -> Place:
        impressions, clicks = (
            TopicPosition(reading.log.topic_id, stream.positions())
            for reading, stream in zip(self._readings, self._topics, strict=True)
        )
        return Place(
            settings.impressions, settings.clicks, settings.join, self.join.state(), (impressions, clicks)
        )

    def read_offsets(self) -> dict[tuple[str, int], int]:
        """How far each partition has been read. Where the streams share a topic, the impressions count."""
        return self._topics[1].counted_offsets() | self._topics[0].counted_offsets()


class _Input(NamedTuple):
    log: TopicLog
    intake: Intake


class Topics:
    def __init__(self, cluster: Cluster, settings: Settings, intakes: Sequence[Intake]) -> None:
        """Raises `FtrlError` if the broker or a topic cannot be reached."""
        self._settings = settings.join
        look_every_s = look_period_s(settings.join)
        with ExitStack() as stack:
            self._inputs = [
                _Input(stack.enter_context(closing(TopicLog(cluster, intake.stream, look_every_s))), intake)
                for intake in intakes
            ]
            self._open_blocks = None
            # Blocks hold no ID's text, so a run that must write IDs reads the impressions itself.
            if settings.join.distributed and not intakes[0].keeps_ids:
                blocks = stack.enter_context(closing(Blocks(cluster, settings, *self._inputs[0])))
                self._open_blocks = blocks.open
            self.close = stack.pop_all().close

    def follow(self, span: Span, place: Place | None, reject: Reject | None, by_time: bool) -> TopicFeeder:
        """Read on for good, after `place` if there is one.

        With `by_time`, a place whose offsets are lost is no error: its time is looked up instead.
        """
        readings = self._readings(reject=reject)
        if place is None:
            return TopicFeeder(Join(self._settings, span), readings, self._seek(span.start_ms))
        if place.positions and span.start_ms <= place.join.frontier_ms:
            try:
                positions = [
                    check_positions(source.log, saved, needs_rereading=place.join.pending > 0)
                    for source, saved in zip(self._inputs, place.positions, strict=True)
                ]
                # What the join holds was read by the old settings. Under new ones, it is read anew.
                if [place.impressions, place.clicks] == [source.intake.stream for source in self._inputs]:
                    join = Join.resume(self._settings, span.until_ms, place.join)
                    return TopicFeeder(join, readings, positions)
            except PlaceLost:
                if not by_time:
                    raise
        join = Join.succeed(self._settings, span, place.join)
        log.info("looking up the place to go on from", time=format_time(join.frontier_ms))
        return TopicFeeder(join, readings, self._seek(join.frontier_ms))

    def replay(self, span: Span) -> TopicFeeder:
        """With no end to `span`, stop at the topics' ends or, if those move, at the last closed window."""
        heads = [head_of(*source) for source in self._inputs]
        head = Head(*map(max, zip(*heads, strict=True)))
        ends = final_ends([source.log for source in self._inputs], head, self._settings, span.until_ms)
        if ends is None and not span.is_bounded:
            span = span._replace(until_ms=head.time_ms - self._settings.window_ms - self._settings.grace_ms)
            log.info("the topics are still being written, so the replay ends at the last closed window")
        until_ms = span.until_ms + self._settings.window_ms + 2 * self._settings.grace_ms
        readings = [reading._replace(until_ms=until_ms) for reading in self._readings(ends)]
        feeder = TopicFeeder(Join(self._settings, span), readings, self._seek(span.start_ms))
        feeder.awaits_backlog = False
        return feeder

    def _readings(
        self, ends: list[dict[int, int]] | None = None, reject: Reject | None = None
    ) -> list[Reading]:
        return [
            Reading(*self._inputs[0], self._settings, ends[0] if ends else None, reject, self._open_blocks),
            Reading(*self._inputs[1], self._settings, ends[1] if ends else None, reject),
        ]

    def _seek(self, start_ms: int) -> Positions:
        """Far enough before `start_ms` to know its duplicates, its clicks, and an outage that it lies in."""
        starts = [source.log.starts() for source in self._inputs]
        positions = [{number: Position.at(offset) for number, offset in each.items()} for each in starts]
        if start_ms > BEGINNING:
            time_ms, clicks = go_back(*self._inputs[1], start_ms - lead_ms(self._settings), CLICKS)
            for stream, found in zip(
                positions, (offsets_before(*self._inputs[0], time_ms), clicks), strict=True
            ):
                for number, offset in found.items():
                    if number not in stream or offset > stream[number].offset:
                        stream[number] = Position(offset, _BEFORE_THE_SPAN, offset)
        return positions
