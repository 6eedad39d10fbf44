"""Tells a partition that has stalled from one that is idle, by what the other traffic does meanwhile."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ftrl_stream.eventtime.partitions import Partition

Partitions = Mapping[int, Partition]

# A silence is against a partition's habit once it should have had this many records.
_MISSED_RECORDS = 8
# Below this share of its usual pace, the other traffic has fallen silent too.
_SLOWEST_PACE = 0.25
# Traffic has plainly moved when the others gain about what the silent partitions had. Far more is a backlog.
_LEAST_GAIN, _MOST_GAIN = 0.75, 1.5
# That must be too much for a swing in the traffic or for chance, and be seen twice in a row.
_PLAIN_SHARE, _PLAIN_SIGMAS, _PLAIN_TIMES = 0.1, 4, 2
_RATIO_RECORDS = 2000  # of each topic, over which their usual ratio is measured


class _Offsets(NamedTuple):
    """How far the topics had been written at some moment."""

    own: Mapping[int, int]
    other: int


class _Rates(NamedTuple):
    """Usual offsets for each millisecond of event time. Empty, or 0, while a topic is still unread."""

    own: Mapping[int, float]
    other: float


class _Traffic(NamedTuple):
    """What has been written since some moment, and the usual rates of the own topic and its silent part."""

    own: int
    other: int
    rate: float
    silent_rate: float


@dataclass
class _Silence:
    """How things stood when a partition's last record had been written."""

    began_s: float
    offsets: _Offsets
    rates: _Rates  # kept, as habits adapt to traffic that has moved
    compared: _Offsets  # where the last comparison of the traffic with those rates ended
    times_moved: int = 0
    judged_s: float = -math.inf
    # Event time as the traffic tells it. Old data may be flowing in faster than the wall clock runs.
    elapsed_ms: float = 0.0


class StallDetector:
    """Watches the partitions of one topic. The `other` topic shows how much traffic there should be."""

    def __init__(self, own: Partitions, other: Partitions, memory_ms: int) -> None:
        """A partition's habit fades once it has been silent for `memory_ms`."""
        self._own, self._other, self._memory_ms = own, other, memory_ms
        self._silences: dict[int, _Silence] = {}
        self._offsets, self._habits = _Offsets({}, 0), _Rates({}, 0)
        self._marks: list[tuple[int, int]] = []  # both topics' summed offsets, at up to two earlier moments

    def observe(self) -> None:
        """Call this whenever partitions have been read or looked at."""
        own = {number: partition.written_offset for number, partition in self._own.items()}
        offsets = self._offsets = _Offsets(own, sum(each.written_offset for each in self._other.values()))
        self._habits = _Rates(self._rates_of(self._own), sum(self._rates_of(self._other).values()))
        rates = self._measured_rates()
        for number, partition in self._own.items():
            silence = self._silences.get(number)
            if partition.end_offset < math.inf and not (
                silence and silence.offsets.own[number] == own[number]
            ):
                self._silences[number] = _Silence(partition.looked_s, offsets, rates, offsets)

    def silent_s(self, number: int) -> float:
        """Since the partition's last record, or its last one that could move its time."""
        partition = self._own[number]
        return max(partition.looked_s - self._silences[number].began_s, partition.rest_s)

    def is_stalled(self, number: int, lag_ms: int) -> bool:
        """Whether a partition that rests at its end should have had records, which went nowhere else.

        `lag_ms` is how far its time is behind the traffic's, which a restart does not forget.
        """
        rate, silence = self._own[number].habit.rate, self._silences[number]
        if not rate or silence.times_moved >= _PLAIN_TIMES:
            return False
        if silence.judged_s != self._own[number].looked_s:
            self._judge(silence, number)
        wall_ms = 1000 * (silence.judged_s - silence.began_s)
        is_flowing = silence.elapsed_ms >= _SLOWEST_PACE * wall_ms
        return is_flowing and rate * max(silence.elapsed_ms, lag_ms) >= _MISSED_RECORDS

    def _judge(self, silence: _Silence, number: int) -> None:
        """This takes a pass over all partitions, so it is done once for each look at their ends."""
        silence.judged_s = self._own[number].looked_s
        # What was unknown when the silence began cannot be measured during it.
        known = silence.rates
        silence.rates = _Rates(
            known.own if known.own.get(number) else self._habits.own, known.other or self._habits.other
        )
        self._compare(silence)
        traffic, wall_ms = (
            self._traffic_since(silence.offsets, silence.rates),
            1000 * (silence.judged_s - silence.began_s),
        )
        silence.elapsed_ms = max(
            count / usual if usual > 0 else wall_ms * (count > 0)
            for count, usual in (
                (traffic.own, traffic.rate - traffic.silent_rate),
                (traffic.other, silence.rates.other),
            )
        )

    def _measured_rates(self) -> _Rates:
        """The habits, scaled to the topics' recent ratio. They do not add up where producers take turns."""
        own, other = self._habits
        if all(each.end_offset < math.inf for topic in (self._own, self._other) for each in topic.values()):
            now = (sum(self._offsets.own.values()), self._offsets.other)
            marks = self._marks = self._marks or [now]
            if min(now[0] - marks[-1][0], now[1] - marks[-1][1]) >= _RATIO_RECORDS:
                marks[:] = marks[-1], now
            written, other_written = now[0] - marks[0][0], now[1] - marks[0][1]
            if other and min(written, other_written) >= _RATIO_RECORDS // 10 and (total := sum(own.values())):
                own = {number: rate / total * other * written / other_written for number, rate in own.items()}
        return _Rates(own, other)

    def _compare(self, silence: _Silence) -> None:
        """Count towards `times_moved`, once there has been enough traffic to tell."""
        own, other, rate, silent_rate = self._traffic_since(silence.compared, silence.rates)
        if not (own and other and silent_rate and silence.rates.other):
            return
        if silent_rate >= rate * max(_PLAIN_SHARE, _PLAIN_SIGMAS * math.sqrt(1 / own + 1 / other)):
            gain = (own / other * silence.rates.other - (rate - silent_rate)) / silent_rate
            silence.times_moved = silence.times_moved + 1 if _LEAST_GAIN <= gain <= _MOST_GAIN else 0
            silence.compared = self._offsets

    def _traffic_since(self, then: _Offsets, rates: _Rates) -> _Traffic:
        gains = {number: offset - then.own.get(number, 0) for number, offset in self._offsets.own.items()}
        silent_rate = sum(rate for number, rate in rates.own.items() if not gains[number])
        return _Traffic(
            sum(gains.values()), self._offsets.other - then.other, sum(rates.own.values()), silent_rate
        )

    def _rates_of(self, partitions: Partitions) -> dict[int, float]:
        """At the time that they have been read to. A partition that has long been silent adds little."""
        if not all(each.habit.rate or each.kept_up for each in partitions.values()):
            return {}
        time_ms = max(each.median_ms for each in partitions.values())
        return {
            number: each.habit.rough_rate * min(self._memory_ms / max(time_ms - each.reached_ms, 1), 1) ** 2
            for number, each in partitions.items()
        }
