"""Reads a trainer's metrics off its join and its learner."""

import math
from collections.abc import Callable

from ftrl_stream.config import Settings
from ftrl_stream.events import BEGINNING, END, Messages, Reason
from ftrl_stream.join.core import Join
from ftrl_stream.join.gaps import Verdict
from ftrl_stream.monitoring.exposition import Distribution, Values
from ftrl_stream.monitoring.status import TrainerStatus
from ftrl_stream.monitoring.trainer_metrics import TrainerMetrics
from ftrl_stream.monitoring.watcher import Watcher
from ftrl_stream.monitoring.windows import Windows
from ftrl_stream.serving.weight_table import WeightTable
from ftrl_stream.training import gate
from ftrl_stream.training.learner import Learner

_NEVER = {
    "impressions": {Reason.NONE, Reason.BAD_LABEL, Reason.UNMATCHED},
    "clicks": {Reason.NONE, Reason.BAD_LABEL, Reason.LATE, Reason.DUPLICATE, Reason.EXCLUDED}
    | {Reason.CLICK_OUTAGE, Reason.DOWNSAMPLED},
}
# Prometheus sees no increase in a series whose first sample is already above zero.
_NO_DROPS = {
    (stream, reason.name.lower()): 0 for stream in _NEVER for reason in Reason if reason not in _NEVER[stream]
}


class Reporter:
    def __init__(
        self,
        settings: Settings,
        join: Join,
        learner: Learner,
        recent: Callable[[], list[Messages]],
        metrics: TrainerMetrics,
    ) -> None:
        """Becomes one of the learner's observers. `recent` gives the newest raw impressions."""
        self._join, self._learner, self._metrics = join, learner, metrics
        self._bits = bits = settings.features.bits
        self._wait_ms = settings.join.window_ms + settings.join.grace_ms
        self._windows = Windows(learner.quality, join.clicks)
        self._watcher = Watcher(
            settings, learner.quality, lambda: WeightTable(learner.model.weights(), bits), recent
        )
        learner.observers.append(self._watcher.observe)
        metrics.publishing.withheld.update(dict.fromkeys(gate.REASONS, 0))
        self._progress: object = None
        self._values: Values = {}

    def report(self, caught_up: bool) -> None:
        """Costs next to nothing while nothing moves. `caught_up`: no impression is left unread."""
        join = self._join
        progress = [
            (books.read, books.used, *books.dropped.values()) for books in (join.impressions, join.clicks)
        ]
        if progress != self._progress:
            self._progress = progress
            self._values = self._learning() | self._books() | self._windows.values() | self._watcher.values()
        values = self._values | {"ftrl_click_outage": join.review.next is Verdict.OUTAGE}
        values["ftrl_late_clicks_ratio"] = join.late_clicks.share
        status = TrainerStatus(self._metrics.clock(), self._due_s(caught_up), 2**self._bits + 1, values)
        self._metrics.update(status)

    def _due_s(self, caught_up: bool) -> float:
        # The last example's age would not do: it grows in a quiet night too.
        oldest_ms = self._join.pending.oldest_ms
        if oldest_ms == END and not caught_up:
            oldest_ms = self._join.frontier_ms
        return (oldest_ms + self._wait_ms) / 1000 if BEGINNING < oldest_ms < END else math.inf

    def _learning(self) -> Values:
        quality = self._learner.quality
        total = quality.total()
        return {
            "ftrl_examples_total": quality.examples,
            "ftrl_weighted_examples_total": total.weight,
            "ftrl_positives_total": total.positives,
            "ftrl_logloss_total": total.loss,
            "ftrl_predicted_total": total.predicted,
            "ftrl_last_example_timestamp_seconds": quality.newest_ms and quality.newest_ms / 1000,
        }

    def _books(self) -> Values:
        join, delays = self._join, self._join.click_table.delays
        streams = {"impressions": join.impressions, "clicks": join.clicks}
        dropped = {
            (stream, reason): count
            for stream, books in streams.items()
            for reason, count in books.dropped.items()
        }
        dropped["impressions", "downsampled"] = self._learner.downsampled
        return {
            "ftrl_read_total": {stream: books.read for stream, books in streams.items()},
            "ftrl_dropped_total": _NO_DROPS | dropped,
            "ftrl_pending": {"impressions": join.pending_impressions, "clicks": join.pending_clicks},
            "ftrl_matched_clicks_total": join.clicks.used,
            "ftrl_click_delay_seconds": Distribution(delays.counts.tolist(), delays.sum_ms / 1000),
            "ftrl_window_seconds": self._wait_ms / 1000,
        }
