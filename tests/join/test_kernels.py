"""The clock and the learning order, against their definitions."""

from statistics import median

import numpy as np
import pytest

from ftrl_stream.events import BEGINNING, ROW, Events
from ftrl_stream.join.clock import STAMPS, Clock
from ftrl_stream.join.pending import learning_order


@pytest.mark.parametrize("jitter_ms", [1, 3, 1000])
def test_a_clock_is_the_highest_median_so_far_however_its_records_are_batched(jitter_ms):
    rng, rows = np.random.default_rng(jitter_ms), np.zeros(2000, ROW)
    rows["time_ms"] = np.arange(2000) // 4 + rng.integers(0, jitter_ms, 2000)
    rows["reason"] = rng.random(2000) < 0.1
    stamps_ms, expected_ms = [BEGINNING] * STAMPS, [BEGINNING]
    for time_ms, reason in rows[["time_ms", "reason"]].tolist():
        stamps_ms += [] if reason else [time_ms]
        expected_ms.append(max(expected_ms[-1], median(stamps_ms[-STAMPS:])))

    clock, found_ms = Clock(), []
    for batch in np.split(rows, np.sort(rng.integers(0, 2000, 100))):
        clock, readings_ms = clock.assign_turns(batch, grace_ms=0)
        found_ms += readings_ms.tolist()
    assert found_ms == expected_ms[1:]
    assert clock.stamps_ms.tolist() == stamps_ms[-STAMPS:]


@pytest.mark.parametrize("hash_bits", [12, 64])
@pytest.mark.parametrize("step_ms", [0, 1, 2**42])
def test_examples_are_ordered_by_turn_and_id_however_far_apart_their_turns_are(step_ms, hash_bits):
    rng, events = np.random.default_rng(0), Events.blank(100_000)
    events.rows["turn_ms"] = rng.integers(-40, 40, len(events)) * step_ms + rng.integers(0, 3, len(events))
    events.rows["id_hash"] = rng.integers(0, 2**hash_bits, len(events), np.uint64)
    keys = events.rows[["turn_ms", "id_hash"]]
    assert keys[learning_order(events)].tolist() == sorted(keys.tolist())
