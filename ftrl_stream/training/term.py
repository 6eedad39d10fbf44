"""One trainer's time as the owner of a model: the loop that learns, reports and publishes."""

import math
import threading
import time
from functools import partial

from ftrl_stream.config import Settings
from ftrl_stream.config.units import format_time
from ftrl_stream.errors import FtrlError
from ftrl_stream.events import Events
from ftrl_stream.join.gaps import Verdict
from ftrl_stream.join.progress import Flow
from ftrl_stream.kafka.election import Seat
from ftrl_stream.logs import log
from ftrl_stream.monitoring.trainer_metrics import TrainerMetrics
from ftrl_stream.reading.ahead import Aside
from ftrl_stream.reading.topics import TopicFeeder
from ftrl_stream.training.gate import Gate
from ftrl_stream.training.learner import Learner
from ftrl_stream.training.publishing import Edition, Publisher
from ftrl_stream.training.reporting import Reporter

_REPORT_EVERY_S = 0.5
_LAST_WORDS_S = 20.0


class _Schedule:
    """Something that is due at once and then every so often, if anything has changed since the last time."""

    def __init__(self, every_ms: int, done: object = None) -> None:
        self._every_s, self._due_s, self._done = every_ms / 1000, -math.inf, done

    def take(self, state: object, now_s: float) -> bool:
        if now_s < self._due_s or state == self._done:
            return False
        self._due_s, self._done = now_s + self._every_s, state
        return True


class Term:
    def __init__(
        self,
        settings: Settings,
        seat: Seat,
        feeder: TopicFeeder,
        learner: Learner,
        metrics: TrainerMetrics,
    ) -> None:
        self._settings, self._seat, self._learner = settings, seat, learner
        self._feeder, self._intakes = feeder, feeder.intakes
        self._reporter = Reporter(settings, feeder.join, learner, lambda: feeder.intakes[0].recent, metrics)
        # The learner is one step behind the join. Whatever reads its state must let it finish first.
        self._learning: Aside[None] = Aside("learner")
        self._gate = Gate(learner.quality.total())
        self._publisher = Publisher(seat, settings, metrics.publishing)
        # The first checkpoint comes at once, so that no restart goes back to what this start has replaced.
        self._checkpoints = _Schedule(settings.checkpoints.every_ms)
        # A new model has nothing to show until the join has given an example.
        self._snapshots = _Schedule(settings.snapshots.every_ms, done=None if learner.quality.examples else 0)
        self._warnings: set[str] = set()

    def run(self, stop: threading.Event) -> None:
        """Train until `stop` is set or the span ends, then checkpoint. Raises `Deposed`."""
        report_s = -math.inf
        try:
            while not stop.is_set() and not self._feeder.join.finished:
                self._seat.confirm()
                if batches := self._feeder.step():
                    self._learning.start(partial(self._learn, batches))
                now_s = time.monotonic()
                if self._publisher.is_free():
                    self._publish(now_s)
                if now_s >= report_s:
                    self._report()
                    report_s = now_s + _REPORT_EVERY_S
            self._await_publisher()
            self._publish(math.inf)
            self._await_publisher()
            self._report()
        finally:
            self._learning.close()
            self._publisher.close()

    def _learn(self, batches: list[Events]) -> None:
        for examples in batches:
            self._learner.learn(examples)
            self._gate.observe(self._learner.quality.total())

    def _publish(self, now_s: float) -> None:
        join = self._feeder.join
        examples = join.impressions.used
        snapshot = self._snapshots.take(examples, now_s)
        progress = (examples, join.frontier_ms, join.impressions.read, join.clicks.read)
        checkpoint = self._checkpoints.take(progress, now_s)
        if snapshot or checkpoint:
            self._learning.finish()
            place = self._feeder.place(self._settings) if checkpoint else None
            # The publisher is free, so it has done with the last copy.
            state = self._learner.checkpoint(place, transient=True)
            if not checkpoint:  # whose place would have brought it
                state.late_share = join.measure_late_share()
            offsets, recent = self._feeder.read_offsets(), self._intakes[0].recent
            self._publisher.submit(Edition(state, recent, offsets, snapshot, self._gate.objection()))

    def _await_publisher(self) -> None:
        deadline_s = time.monotonic() + _LAST_WORDS_S
        while not self._publisher.is_free(wait_s=0.05):
            self._seat.confirm()
            if time.monotonic() > deadline_s:
                raise FtrlError(
                    "The broker did not take the last checkpoint.\n"
                    "Nothing is lost: the next start goes on from the one before."
                )

    def _report(self) -> None:
        join = self._feeder.join
        in_outage = join.review.next is Verdict.OUTAGE
        self._learning.finish()
        self._reporter.report(self._feeder.impressions.caught_up)

        warnings = set()
        if in_outage:
            warnings.add(f"No click since {format_time(join.review.until_ms)}. Training waits for them.")
        for intake, stream in zip(
            self._intakes, (self._feeder.impressions, self._feeder.clicks), strict=True
        ):
            if complaint := intake.complaint():
                # With an end to reach and nothing more to read, waiting would only hang.
                if join.span.is_bounded and stream.caught_up and stream.reach.flow is Flow.SILENT:
                    raise FtrlError(complaint)
                warnings.add(complaint)
        for warning in warnings - self._warnings:
            log.warning(warning)
        self._warnings = warnings
