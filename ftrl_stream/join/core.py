"""The join: impressions and clicks in, examples out, in an order that depends on the log alone.

Every record comes with its *turn*. The *frontier* is the time before which all turns are decided.
"""

import copy
from collections import Counter
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from ftrl_stream.config import JoinSettings
from ftrl_stream.errors import FtrlError
from ftrl_stream.events import BEGINNING, END, Array, Events, Reason
from ftrl_stream.join.books import Books, RecentDrops
from ftrl_stream.join.census import Census
from ftrl_stream.join.clicks import CLICK, ClickTable
from ftrl_stream.join.columns import Columns, from_columns, restore_events, store_events, to_columns
from ftrl_stream.join.duplicates import RecentIds, Repeats
from ftrl_stream.join.gaps import Gaps, Review, Verdict, drop_between
from ftrl_stream.join.late_clicks import LateClicks, LateState
from ftrl_stream.join.pending import Pending
from ftrl_stream.join.progress import Flow, Progress
from ftrl_stream.join.runs import RunCount, Runs


class HoldsTooMuchError(FtrlError):
    """The join has reached `join.max_held`."""


class Span(NamedTuple):
    """The turns to learn. Records outside are not counted."""

    start_ms: int = BEGINNING
    until_ms: int = END

    @property
    def is_bounded(self) -> bool:
        return self.until_ms < END


class JoinState(Struct):
    """The join at its frontier, less the impressions that can be read again."""

    frontier_ms: int
    span: Span
    impressions: Books
    clicks: Books
    pending: int  # impressions that are in the books, and must be read again
    click_table: Columns
    repeats: Repeats
    census: Census
    gaps: Gaps
    run_count: RunCount
    held: Columns
    late: LateState | None = None
    recent_drops: list[RecentDrops] = field(default_factory=lambda: [RecentDrops(), RecentDrops()])


class Join:
    def __init__(self, settings: JoinSettings, span: Span) -> None:
        self.settings, self.span = settings, span
        self.frontier_ms = span.start_ms
        self.newest_ms = BEGINNING  # the latest turn of any impression
        self.impressions, self.clicks = Books(), Books()
        self.census = Census()
        self.gaps = Gaps()
        self.review = Review(BEGINNING, Verdict.NEEDS_CLICKS)
        self.labels_until_ms = BEGINNING  # as far as the clicks go, earlier turns can be labelled
        self.finished = False
        self.pending = Pending()
        self.click_table = ClickTable(settings)
        self.late_clicks = LateClicks(settings)
        self._recent_ids = RecentIds(settings.lateness_ms)
        self._runs = Runs(RunCount(), Events.blank())
        self._recent_drops = [RecentDrops(), RecentDrops()]
        self._expired_ms = BEGINNING

    @classmethod
    def resume(cls, settings: JoinSettings, until_ms: int, state: JoinState) -> "Join":
        """Impressions from `forget_ms` on must then be read again, and given to `recall`."""
        join = cls(settings, Span(state.span.start_ms, until_ms))
        join._recent_drops = state.recent_drops
        join.frontier_ms, join.census, join.gaps = state.frontier_ms, state.census, state.gaps
        join.newest_ms = max(state.frontier_ms - 1, BEGINNING)
        join.impressions, join.clicks = state.impressions, state.clicks
        clicks = from_columns(state.click_table, CLICK)
        join.click_table.add(clicks, clicks["counted"])
        join._recent_ids = RecentIds(settings.lateness_ms, state.repeats)
        join._runs = Runs(state.run_count, restore_events(state.held))
        join.late_clicks = LateClicks(settings, state.late)
        return join

    @classmethod
    def succeed(cls, settings: JoinSettings, span: Span, state: JoinState) -> "Join":
        """Go on after `state` with no offsets to go by. What it had read but not decided is read anew."""
        join = cls(settings, span._replace(start_ms=max(span.start_ms, state.frontier_ms)))
        join._runs = Runs(state.run_count, restore_events(state.held))
        join.late_clicks = LateClicks(settings, state.late)
        join.impressions, join.clicks = state.impressions.settled(), state.clicks.settled()
        join.impressions.read += join._runs.held_count
        return join

    def state(self) -> JoinState:
        """A copy that later joining leaves alone. Take it right after `release`."""
        self.measure_late_share()
        return JoinState(
            frontier_ms=self.frontier_ms,
            span=self.span,
            impressions=copy.deepcopy(self.impressions),
            clicks=copy.deepcopy(self.clicks),
            # Just after a restart they have not been read again, and only the books know of them.
            pending=self.impressions.read - self.impressions.settled().read - self._runs.held_count,
            click_table=to_columns(self.click_table.clicks),
            repeats=self._recent_ids.repeats(),
            census=self.census,
            gaps=copy.deepcopy(self.gaps),
            run_count=self._runs.count,
            held=store_events(self._runs.held),
            late=self.late_clicks.state(),
            recent_drops=self._drops_since(self.frontier_ms),
        )

    def measure_late_share(self) -> float | None:
        """The share of clicks that the window misses, if it is known. Call it right after `release`."""
        if self.settings.horizon_ms:
            self.late_clicks.add_clicks(self.click_table.clicks, self.frontier_ms)
            self.late_clicks.settle(self.frontier_ms)
        return self.late_clicks.share

    @property
    def forget_ms(self) -> int:
        """No record with an earlier turn matters any more."""
        return self.frontier_ms - max(self.settings.lateness_ms, self.settings.grace_ms)

    @property
    def pending_impressions(self) -> int:
        return len(self.pending) + self._runs.held_count

    @property
    def pending_clicks(self) -> int:
        return int(np.count_nonzero(~self.click_table.clicks["counted"]))

    def add_impressions(self, impressions: Events) -> None:
        valid, inside = self._enter(impressions.rows, self.impressions, self._recent_drops[0])
        if not inside.all():
            self.recall(impressions.take(~inside))
        self.census = self.census.plus(impressions.where(valid).rows["turn_ms"])
        self._queue(impressions.where(valid & inside))

    def recall(self, impressions: Events) -> None:
        """Take impressions that were read before a restart. None is counted or learned twice."""
        valid = impressions.take(impressions.rows["reason"] == Reason.NONE)
        turns_ms = valid.rows["turn_ms"]
        decided = valid.rows.compress((self.forget_ms <= turns_ms) & (turns_ms < self.frontier_ms))
        self._exclude(decided)
        self._recent_ids.recall(decided.compress(decided["reason"] == Reason.NONE))
        self._queue(valid.take(turns_ms >= self.frontier_ms))

    def add_clicks(self, clicks: Events) -> None:
        valid, inside = self._enter(clicks.rows, self.clicks, self._recent_drops[1])
        rows = clicks.rows.compress(valid)
        self.click_table.add(rows, counted=~inside[valid])
        self.gaps.add(rows["turn_ms"])
        self._check_bound(len(self.click_table), "clicks", "join.window")

    def release(self, progress: Progress, census: Census) -> list[Events]:
        """Label and return, in learning order, the impressions whose windows have ended.

        `census` is our own or, where a scout has counted further, the scout's.
        """
        self.review = self.gaps.review(progress, census)
        # Clicks that have ended bring no backlog to wait for.
        lost = self.review.next is Verdict.OUTAGE and progress.clicks.flow is Flow.ENDED
        clicks_until_ms = min(progress.clicks.until_ms, END if lost else self.review.until_ms)
        self.labels_until_ms = END if clicks_until_ms == END else clicks_until_ms - self.settings.window_ms
        closed_ms = min(progress.impressions.until_ms, self.labels_until_ms, self.span.until_ms)
        ended = progress.impressions.flow is Flow.ENDED
        started = ended or self.newest_ms > BEGINNING
        self.finished = started and max(closed_ms, self.frontier_ms) >= self.span.until_ms

        # Going past the newest impression would gain nothing, and put the next one behind the frontier.
        frontier_ms = max(self.frontier_ms, min(closed_ms, self.newest_ms + 1))
        examples = self._label(self.pending.take(frontier_ms), lost)
        self.frontier_ms = frontier_ms
        if self.settings.horizon_ms:
            self.late_clicks.add_examples(examples.rows)
        self._expire(max(closed_ms, frontier_ms) if ended else frontier_ms)
        if self.late_clicks.is_full:
            self.measure_late_share()

        flush = self.finished or progress.clicks.flow is Flow.SILENT
        screened = [self._count_drops(part) for part in self._runs.screen(examples, flush) if len(part)]
        self.impressions.used += sum(map(len, screened))
        return screened

    def dropped(self) -> dict[str, dict[str, int]]:
        """The drops within the span. Once it is finished, a click that has not matched never will."""
        beyond = self._drops_since(self.span.until_ms)
        impressions = Counter(self.impressions.dropped) - beyond[0].by_reason()
        clicks = Counter(self.clicks.dropped) - beyond[1].by_reason()
        table = self.click_table.clicks
        if self.finished:
            waiting = ~table["counted"] & (table["turn_ms"] < self.span.until_ms)
            clicks["unmatched"] += int(np.count_nonzero(waiting))
        return {"impressions": dict(impressions), "clicks": dict(+clicks)}

    def _enter(self, rows: Array, books: Books, recent_drops: RecentDrops) -> tuple[Array, Array]:
        """Count new records. Returns masks of the valid ones, and of those not before the span."""
        turns_ms = rows["turn_ms"]
        inside = (turns_ms >= self.span.start_ms) | (turns_ms <= BEGINNING)
        books.read += int(np.count_nonzero(inside))
        valid = rows["reason"] == Reason.NONE
        if not valid.all():
            books.drop_rows(rows.compress(inside))
            recent_drops.add(rows.compress(~valid & (turns_ms >= self.frontier_ms)))
        return valid, inside

    def _drops_since(self, start_ms: int) -> list[RecentDrops]:
        return [drops.since(start_ms) for drops in self._recent_drops]

    def _queue(self, impressions: Events) -> None:
        self.newest_ms = int(impressions.rows["turn_ms"].max(initial=self.newest_ms))
        self.pending.add(impressions)
        self._check_bound(len(self.pending), "impressions", "join.grace")

    def _label(self, due: Events, clicks_lost: bool) -> Events:
        if not len(due):
            return due
        self._exclude(due.rows)
        self._recent_ids.drop_duplicates(due.rows, self.frontier_ms)
        self.clicks.used += self.click_table.label(due.rows)
        self.gaps.drop(due.rows, self.settings.window_ms, self.forget_ms)
        if clicks_lost:
            drop_between(due.rows, self.review.until_ms - self.settings.window_ms, END, Reason.CLICK_OUTAGE)
        return self._count_drops(due)

    def _exclude(self, rows: Array) -> None:
        for start_ms, end_ms in self.settings.exclude:
            drop_between(rows, start_ms, end_ms, Reason.EXCLUDED)

    def _count_drops(self, impressions: Events) -> Events:
        return impressions.where(self.impressions.drop_rows(impressions.rows))

    def _expire(self, closed_ms: int) -> None:
        # This takes a pass over all clicks, so it waits until a fair share of them can go.
        memory_ms = self.frontier_ms - self.forget_ms
        if closed_ms >= self._expired_ms + (self.settings.window_ms + memory_ms) // 8:
            self._expired_ms = closed_ms
            if self.settings.horizon_ms:
                passed_ms = min(closed_ms - memory_ms, self.frontier_ms)
                self.late_clicks.add_clicks(self.click_table.clicks, passed_ms)
            self.clicks.drop(Reason.UNMATCHED, self.click_table.expire(closed_ms - memory_ms))
            self.census = self.census.since(self.gaps.span_start_ms)
            self._recent_drops = self._drops_since(min(closed_ms, self.span.until_ms))

    def _check_bound(self, count: int, records: str, setting: str) -> None:
        if count > self.settings.max_held:
            raise HoldsTooMuchError(
                f"The join holds {count:,} {records}, which is more than join.max_held.\n"
                f"Check that their times move on, shorten {setting}, or raise join.max_held."
            )
