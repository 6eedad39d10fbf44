"""A replica's metrics. Worker processes share them through prometheus-client's multiprocess mode."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, multiprocess

from ftrl_stream.events import Array
from ftrl_stream.model.snapshot import Snapshot

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"

_PROBABILITIES = (0.0001, 0.0003, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0)


class ReplicaMetrics:
    """Counters are summed over the workers, and a gauge is that of the worker that is furthest behind."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(name, meaning, registry=registry, multiprocess_mode="livemin")

        self._ready = gauge("ftrl_replica_ready", "1 once a model is loaded.")
        self._version = gauge("ftrl_replica_version", "The version that is served; 0 for a file.")
        self._weights = gauge("ftrl_replica_nonzero_weights", "The non-zero weights of that version.")
        self._loaded = gauge("ftrl_replica_loaded_timestamp_seconds", "When that version was loaded.")
        self._last_example = gauge(
            "ftrl_replica_last_example_timestamp_seconds", "The time of its last example; 0 if it has none."
        )
        self._probabilities = Histogram(
            "ftrl_replica_probability", "The probabilities given.", buckets=_PROBABILITIES, registry=registry
        )
        self._missing = Counter(
            "ftrl_replica_missing_fields_total",
            "Instances without a field that all recent examples had.",
            ["field"],
            registry=registry,
        )
        self._requests = Counter(
            "ftrl_replica_requests_total", "Requests to /predict.", ["status"], registry=registry
        )
        self._latency = Histogram(
            "ftrl_replica_request_seconds", "The time to answer them.", buckets=_SECONDS, registry=registry
        )

    def loaded(self, version: int, snapshot: Snapshot) -> None:
        self._version.set(version)
        self._weights.set(len(snapshot.weights.slots))
        self._last_example.set((snapshot.last_example_ms or 0) / 1000)
        self._loaded.set_to_current_time()
        self._ready.set(1)

    def scored(self, probabilities: Array, missing: Mapping[str, int]) -> None:
        # `observe` takes one value at a time, and longer than it took to compute.
        self._probabilities._sum.inc(float(probabilities.sum()))
        counts = np.bincount(np.searchsorted(_PROBABILITIES, probabilities)).tolist()
        for bucket, count in zip(self._probabilities._buckets, counts, strict=False):
            if count:
                bucket.inc(count)
        for field, count in missing.items():
            self._missing.labels(field).inc(count)

    def answered(self, status: int, duration_s: float) -> None:
        self._requests.labels(status).inc()
        self._latency.observe(duration_s)


def registry_of_workers() -> CollectorRegistry:
    """The metrics of all workers. Call it as a worker starts: it forgets the gauges of those that died."""
    for file in Path(os.environ[SHARED_FOLDER]).glob("gauge_live*.db"):
        pid = int(file.stem.rpartition("_")[2])
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            file.unlink(missing_ok=True)
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return registry
