import numpy as np
import pytest

from ftrl_stream.events import ROW
from ftrl_stream.join.duplicates import RecentIds


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("low_bits", [0xFFFFFFFF, 0xF8000000], ids=["spread", "crowded"])
def test_ids_are_remembered_for_one_lateness_while_the_table_grows_and_shrinks(seed, low_bits):
    rng, recent, learned_ms = np.random.default_rng(seed), RecentIds(lateness_ms=10), {}
    names = rng.integers(0, 2**64, 30_000, np.uint64) & np.uint64(0xFFFFFFFF00000000 | low_bits)
    for now_ms, count in enumerate([500] * 150 + [30] * 600):
        rows = np.zeros(count, ROW)
        rows["id_hash"], rows["turn_ms"] = rng.choice(names, count), now_ms
        recent.drop_duplicates(rows, frontier_ms=now_ms)
        for name, reason in rows[["id_hash", "reason"]].tolist():
            assert bool(reason) == (now_ms - learned_ms.get(name, -99) <= 10)
            if not reason:
                learned_ms[name] = now_ms


def test_steady_traffic_takes_no_new_memory_and_repeats_take_none():
    rng, recent, tables = np.random.default_rng(0), RecentIds(lateness_ms=10), []
    for now_ms in range(200):
        rows = np.zeros(2000, ROW)
        rows["id_hash"], rows["turn_ms"] = rng.integers(0, 2**64, 2000, np.uint64), now_ms
        if now_ms >= 100:
            rows["id_hash"] = 7
        recent.drop_duplicates(rows, frontier_ms=now_ms)
        tables.append(recent._learned_ms.buckets.words)
    assert tables[20] is tables[99]
    assert tables[-1].nbytes < tables[99].nbytes / 3
