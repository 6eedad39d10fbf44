"""The trainer's metrics. Counters come from the model's books, so they go on across restarts."""

from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ftrl_stream.errors import FtrlError
from ftrl_stream.monitoring.status import PublishingStatus, TrainerStatus

WINDOWS_S = {"1m": 60, "10m": 600, "1h": 3600}


class TrainerMetrics(Collector):
    """The training thread renders the metrics, so a scrape never sees half a batch."""

    def __init__(self) -> None:
        self.publishing = PublishingStatus()
        self._families: list[Metric] = []
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(namespace="ftrl", registry=self.registry)

    def serve(self, address: tuple[str, int]) -> None:
        try:
            start_http_server(address[1], address[0], self.registry)
        except OSError as error:
            raise FtrlError(
                f"Cannot serve metrics on {address[0]}:{address[1]}: {error.strerror}.\n"
                "Set metrics.listen to a free address."
            ) from None

    def update(self, status: TrainerStatus | None) -> None:
        """A trainer that stands by has no status."""
        leader = _family("ftrl_leader", "1 while this trainer owns the model.", (), {(): status is not None})
        self._families = [leader, *(_training(status) if status else ()), *_publishing(self.publishing)]

    def collect(self) -> Iterable[Metric]:
        return self._families


def _family(
    name: str, meaning: str, labels: tuple[str, ...], values: Mapping[tuple[str, ...], float | None]
) -> Metric:
    family = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
        name, meaning, labels=labels
    )
    for label_values, value in values.items():
        if value is not None:
            family.add_metric(label_values, value)
    return family


def _training(status: TrainerStatus) -> Iterator[Metric]:
    quality, join, total = status.quality, status.join, status.quality.total()
    yield _family("ftrl_examples_total", "Examples learned.", (), {(): quality.examples})
    yield _family("ftrl_positives_total", "Examples that had a click.", (), {(): total.positives})
    yield _family("ftrl_logloss_total", "The sum of the examples' losses.", (), {(): total.loss})
    recent = {(window,): quality.recent(seconds) for window, seconds in WINDOWS_S.items()}
    for name, meaning, measure in (
        ("ftrl_rolling_logloss", "Logloss over a window of event time.", "logloss"),
        ("ftrl_rolling_logloss_sum", "The sum of the losses in that window.", "loss"),
        ("ftrl_rolling_examples", "The examples in that window.", "weight"),
    ):
        yield _family(
            name, meaning, ("window",), {key: getattr(sums, measure) for key, sums in recent.items()}
        )

    books = {"impressions": join.impressions, "clicks": join.clicks}
    dropped = {(stream, reason): count for stream in books for reason, count in books[stream].dropped.items()}
    dropped["impressions", "downsampled"] = status.downsampled
    pending = {("impressions",): join.pending_impressions, ("clicks",): join.pending_clicks}
    yield _family(
        "ftrl_read_total", "Records read.", ("stream",), {(name,): books[name].read for name in books}
    )
    yield _family("ftrl_dropped_total", "Records dropped.", ("stream", "reason"), dropped)
    yield _family("ftrl_pending", "Records that the join holds.", ("stream",), pending)
    yield _family("ftrl_matched_clicks_total", "Clicks that found an impression.", (), {(): join.clicks.used})
    yield _family("ftrl_click_outage", "1 while training waits for clicks.", (), {(): status.in_outage})


def _publishing(status: PublishingStatus) -> Iterator[Metric]:
    counts = {(kind,): count for kind, count in status.counts.copy().items()}
    withheld = {(reason,): count for reason, count in status.withheld.copy().items()}
    yield _family("ftrl_published_total", "Snapshots and checkpoints published.", ("kind",), counts)
    yield _family("ftrl_snapshots_withheld_total", "Snapshots withheld.", ("reason",), withheld)
    yield _family("ftrl_nonzero_weights", "Weights that are not zero.", (), {(): status.nonzero_weights})
