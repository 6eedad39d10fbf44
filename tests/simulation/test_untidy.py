"""The simulator's faults change what is sent, and never the truth."""

import json
from collections import Counter

import numpy as np
import pytest

from ftrl_stream.simulation.scenario import Scenario
from ftrl_stream.simulation.traffic import simulate

EVENTS, MINUTE = 40_000, 60_000


def sent(stream, events=EVENTS, **faults):
    """Each record's ID, its stamp, and when it is sent."""
    blocks = list(simulate(Scenario(fields=10, rate=20, click_rate=0.3, **faults), events))
    lines = b"".join(getattr(block, stream).data.tobytes() for block in blocks).splitlines()
    times_ms = np.concatenate(
        [each.click_times_ms if stream == "clicks" else each.sent_ms for each in blocks]
    )
    assert (np.diff(times_ms) >= 0).all()
    events = map(json.loads, lines)
    return [(each["impression_id"], each["timestamp"], at) for each, at in zip(events, times_ms, strict=True)]


def shares(values):
    counts = Counter(values)
    return {value: pytest.approx(count / counts.total(), abs=0.01) for value, count in counts.items()}


@pytest.mark.parametrize("stream", ["impressions", "clicks"])
def test_wrong_clocks_move_stamps_both_ways_and_slow_sources_move_none(stream):
    true_ms = {name: stamp for name, stamp, _ in sent(stream)}
    records = sent(stream, wrong_clocks=0.2, **{f"slow_{stream}": 0.3})
    assert sorted(name for name, *_ in records) == sorted(true_ms)
    errors = shares(stamp - true_ms[name] for name, stamp, _ in records)
    assert errors == {0: 0.8, 30 * MINUTE: 0.1, -30 * MINUTE: 0.1}
    assert shares(at - true_ms[name] for name, _, at in records) == {0: 0.7, 3 * MINUTE: 0.3}


def test_a_burst_strikes_all_records_of_its_stretch():
    records = sent("impressions", wrong_clocks=0.1, burst_ms=5000)
    errors = {(at // 5000, stamp - at) for _, stamp, at in records}
    assert len(errors) == len(dict(errors)) == 400
    assert 20 < sum(error != 0 for _, error in errors) < 60


def test_repeats_are_the_same_records_later():
    records = sent("impressions", repeats=0.25)
    assert shares(at - stamp for _, stamp, at in records) == {0: 0.8, 3 * MINUTE: 0.2}
    assert {each[:2] for each in records} == {each[:2] for each in sent("impressions")}


def test_an_outage_loses_the_clicks_that_a_stall_only_holds_up():
    start_ms, tidy = Scenario.start_ms + 5 * MINUTE, sent("clicks")
    is_paused = [start_ms <= stamp < start_ms + 15 * MINUTE for _, stamp, _ in tidy]
    pairs = list(zip(tidy, is_paused, strict=True))
    assert sent("clicks", outage_after_ms=5 * MINUTE) == [record for record, paused in pairs if not paused]
    held_up = [(*record[:2], start_ms + 15 * MINUTE) if paused else record for record, paused in pairs]
    assert sent("clicks", stall_after_ms=5 * MINUTE) == held_up
