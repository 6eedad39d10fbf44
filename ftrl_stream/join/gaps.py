"""The outage guard's first half: gaps in the clicks' times.

A gap is an outage when it holds more impressions than the span of the 200 clicks before
it did. The gap before the first click is held against the 200 clicks after it instead.
"""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from ftrl_stream.events import BEGINNING, END, Array, Reason
from ftrl_stream.join.census import Census, seconds_between, seconds_touching
from ftrl_stream.join.progress import Flow, Progress

CLICKS = 200

# Counting means reading ahead, so a gap is only counted once it has lasted this share of the span.
_SUSPICIOUS_SHARE = 0.25


class Verdict(Enum):
    FINE = auto()
    OUTAGE = auto()
    NEEDS_CLICKS = auto()
    NEEDS_COUNTS = auto()


class Review(NamedTuple):
    """Every gap that starts before `until_ms` is decided. `next` says what stands in the way there."""

    until_ms: int
    next: Verdict


class Gaps(Struct):
    """All of this depends on the log alone, so it is the same live, in a replay and after a restart."""

    passed_ms: Array = field(default_factory=lambda: np.empty(0, np.int64))  # the last 200 clicks reviewed
    waiting_ms: Array = field(default_factory=lambda: np.empty(0, np.int64))
    outages: list[tuple[int, int]] = []

    @property
    def span_start_ms(self) -> int:
        """No count before this time is needed again."""
        return int(self.passed_ms[0]) if len(self.passed_ms) else BEGINNING

    @property
    def last_click_ms(self) -> int:
        return int(self.passed_ms[-1]) if len(self.passed_ms) else BEGINNING

    def add(self, turns_ms: Array) -> None:
        self.waiting_ms = np.sort(np.append(self.waiting_ms, np.maximum(turns_ms, self.last_click_ms)))

    def review(self, progress: Progress, census: Census) -> Review:
        """Decide the gaps between the clicks that have been read, as far as `census` allows."""
        first = len(self.passed_ms)
        final_ms = self.waiting_ms[: self.waiting_ms.searchsorted(progress.clicks.until_ms)]
        times_ms = np.append(self.passed_ms, final_ms)
        for index in _suspects(times_ms, first):
            verdict = _judge(times_ms, index, progress, census)
            if verdict is Verdict.OUTAGE:
                self.outages.append((int(times_ms[index - 1]) if index else BEGINNING, int(times_ms[index])))
            elif verdict is not Verdict.FINE:
                self._pass(times_ms[:index], first)
                return Review(self.last_click_ms, verdict)
        self._pass(times_ms, first)
        verdict = self._judge_open_gap(progress, census)
        return Review(END if verdict is Verdict.FINE else self.last_click_ms, verdict)

    def drop(self, rows: Array, window_ms: int, forget_ms: int) -> None:
        """Drop the impressions whose window overlaps an outage."""
        self.outages = [outage for outage in self.outages if outage[1] >= forget_ms]
        for start_ms, end_ms in self.outages:
            drop_between(rows, start_ms - window_ms, end_ms, Reason.CLICK_OUTAGE)

    def _pass(self, times_ms: Array, first: int) -> None:
        self.passed_ms, self.waiting_ms = times_ms[-CLICKS:], self.waiting_ms[len(times_ms) - first :]

    def _judge_open_gap(self, progress: Progress, census: Census) -> Verdict:
        """The gap after the last click. Where it is an outage, a backlog may still fill it."""
        if 0 < len(self.passed_ms) < CLICKS:
            return Verdict.FINE
        if progress.clicks.flow is Flow.FLOWING or (len(self.waiting_ms) and not len(self.passed_ms)):
            return Verdict.NEEDS_CLICKS
        # A click that is stamped far ahead ends this gap, but training must not wait for its time.
        gap = seconds_between(self.last_click_ms, int(self.waiting_ms.min(initial=progress.counted.until_ms)))
        if not len(self.passed_ms):
            # Before the first click, the clicks that will judge this gap are yet to come.
            undecided = progress.clicks.flow is Flow.SILENT and not progress.quiet
            thin = progress.caught_up and census.count(gap) <= CLICKS
            return Verdict.NEEDS_COUNTS if undecided and not thin else Verdict.FINE
        span = seconds_touching(self.span_start_ms, self.last_click_ms)
        inside, usual = census.count(gap), _usual(census, span)
        if inside > usual:
            return Verdict.OUTAGE
        if progress.quiet:
            return Verdict.FINE
        # At the usual pace this will soon be an outage, and what is learned now cannot be taken back.
        on_pace = 2 * inside * len(span) >= usual * len(gap)
        thin = progress.clicks.flow is Flow.SILENT and progress.caught_up and not on_pace
        return Verdict.FINE if thin else Verdict.NEEDS_COUNTS


def drop_between(rows: Array, start_ms: int, end_ms: int, reason: Reason) -> None:
    within = (rows["time_ms"] >= start_ms) & (rows["time_ms"] < end_ms)
    rows["reason"][within & (rows["reason"] == Reason.NONE)] = reason


def _suspects(times_ms: Array, first: int) -> list[int]:
    """The indexes, from `first` on, of the clicks that end a gap worth counting."""
    gaps_ms = times_ms[CLICKS:] - times_ms[CLICKS - 1 : -1]
    spans_ms = times_ms[CLICKS - 1 : -1] - times_ms[:-CLICKS]
    later: list[int] = (
        np.flatnonzero(gaps_ms > np.maximum(_SUSPICIOUS_SHARE * spans_ms, 1000)) + CLICKS
    ).tolist()
    return [0, *later] if first == 0 and len(times_ms) else later


def _judge(times_ms: Array, index: int, progress: Progress, census: Census) -> Verdict:
    """The gap that ends at `times_ms[index]`."""
    end_ms, counted_ms = int(times_ms[index]), progress.counted.until_ms
    if index == 0:
        return _judge_first_gap(times_ms, progress, census)
    start_ms = int(times_ms[index - 1])
    inside = census.count(seconds_between(start_ms, min(end_ms, counted_ms)))
    if inside > _usual(census, seconds_touching(int(times_ms[index - CLICKS]), start_ms)):
        return Verdict.OUTAGE
    return Verdict.FINE if counted_ms >= end_ms else Verdict.NEEDS_COUNTS


def _judge_first_gap(times_ms: Array, progress: Progress, census: Census) -> Verdict:
    enough_clicks, counted_ms = len(times_ms) >= CLICKS, progress.counted.until_ms
    if not enough_clicks and progress.clicks.flow is Flow.ENDED:
        return Verdict.FINE
    if counted_ms < times_ms[0]:
        return Verdict.NEEDS_COUNTS
    # While the span is still growing, so is its count: once that is high enough, it stays so.
    span_end_ms = int(times_ms[CLICKS - 1]) if enough_clicks else progress.clicks.until_ms
    span = seconds_touching(int(times_ms[0]), span_end_ms)
    if census.count(seconds_between(BEGINNING, int(times_ms[0]))) <= _usual(census, span):
        return Verdict.FINE
    if counted_ms < span.stop * 1000:
        return Verdict.NEEDS_COUNTS
    if enough_clicks:
        return Verdict.OUTAGE
    return Verdict.FINE if progress.quiet else Verdict.NEEDS_CLICKS


def _usual(census: Census, span: range) -> int:
    # Fewer impressions than clicks says nothing about the rate, and thin traffic is no outage.
    return max(census.count(span), CLICKS)
