"""What the trainer holds does not grow with the window or with time."""

import time

import numpy as np
import psutil
import pytest

from ftrl_stream.config import JoinSettings
from ftrl_stream.events import Events
from ftrl_stream.eventtime.progress import ENDED, Progress
from ftrl_stream.join.core import Join, Span
from tests.commands import COMMAND, flags, until

pytestmark = pytest.mark.soak
EVENTS, RATE = 50_000_000, 5000


def test_memory_is_flat_and_hardly_depends_on_the_window(new_site, own_kafka):
    site = new_site((4, 2), own_kafka)
    site.settings = site.places
    traffic = ["--events", EVENTS, "--rate", RATE, "--click-rate", 0.01, "--fields", 10, "--churn", 0]
    assert psutil.Popen([*COMMAND, "simulate", *map(str, traffic), *flags(site.settings)]).wait() == 0

    peaks = {}
    for window in ("1m", "60m"):
        end = until(EVENTS // RATE * 1000 - 30_000)
        # A checkpoint is the peak, so each third of the run must have one.
        settings = {"join__window": window, "join__idle": "5s", "checkpoints__every": "5s"}
        trainer = site.start("train", "--fresh", *end, **settings)
        process, samples = psutil.Process(trainer.process.pid), []
        while (examples := trainer.metric("ftrl_examples_total")) < 0.99 * EVENTS - 60 * RATE:
            samples.append((examples, process.memory_info().rss / 2**20))
            time.sleep(0.2)
        trainer.stop()
        early, late = (
            max(mib for at, mib in samples if low <= at / EVENTS < low + 0.3) for low in (0.37, 0.67)
        )
        peaks[window] = max(mib for _, mib in samples)
        print(f"{window}: peak {peaks[window]:.0f} MiB; middle third {early:.0f}, last third {late:.0f}")
        assert late < 1.1 * early
    assert peaks["60m"] < 1.25 * peaks["1m"]


@pytest.mark.parametrize("constant", ["time_ms", "id_hash"])
def test_one_timestamp_or_one_id_is_joined_like_any_other_traffic(constant):
    """The time limit of a test catches quadratic work. The times are printed for the record."""
    for count in (1000, 1_000_000, 10_000_000):
        events, rng = Events.blank(count), np.random.default_rng(0)
        events.rows["time_ms"], events.rows["id_hash"] = np.arange(count) // 5, rng.integers(0, 2**63, count)
        events.rows[constant] = 7
        events.rows["turn_ms"] = events.rows["time_ms"]
        join, started_s = Join(JoinSettings(), Span()), time.process_time()
        join.add_clicks(events.take(slice(0, None, 100)))
        for start in range(0, count, 5000):
            join.add_impressions(events.take(slice(start, start + 5000)))
        join.release(Progress(ENDED, ENDED))
        print(f"one {constant}, {count:,} impressions: {time.process_time() - started_s:.2f} s")
        assert join.impressions.used == (count if constant == "time_ms" else 1)
