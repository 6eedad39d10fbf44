import numpy as np
import pytest

from ftrl_stream.events import ROW
from ftrl_stream.join.duplicates import RecentIds


@pytest.mark.parametrize("seed", range(3))
def test_ids_are_remembered_for_one_lateness_while_the_table_grows_is_swept_and_shrinks(seed):
    rng, recent, learned_ms = np.random.default_rng(seed), RecentIds(lateness_ms=10), {}
    names = rng.integers(0, 2**64, 30_000, np.uint64)
    for now_ms, count in enumerate([500] * 150 + [30] * 600):
        rows = np.zeros(count, ROW)
        rows["id_hash"], rows["turn_ms"] = rng.choice(names, count), now_ms
        recent.drop_duplicates(rows, frontier_ms=now_ms)
        for name, reason in rows[["id_hash", "reason"]].tolist():
            assert bool(reason) == (now_ms - learned_ms.get(name, -99) <= 10)
            if not reason:
                learned_ms[name] = now_ms
