"""Files that are nearly in order are not sorted, and give the model of files that are."""

import json
import random

import pytest

from ftrl_stream.formats import lines
from ftrl_stream.reading import streaming
from ftrl_stream.replay import history
from tests.commands import write_lines
from tests.replay.test_replay import invoke
from tests.world import T0, after, before, traffic

IMPRESSIONS, CLICKS = traffic(1, 30_000, rate=0.1)


def jittered(events):
    rng = random.Random(0)
    return sorted(events, key=lambda event: event["timestamp"] + rng.randrange(500))


# The impressions, the clicks, and whether the impressions must be sorted.
CASES = {
    "in order": (IMPRESSIONS, CLICKS, False),
    "jittered, with duplicates": (jittered(IMPRESSIONS + IMPRESSIONS[::7]), CLICKS[::-1], False),
    "a long stretch of garbage": (
        [*IMPRESSIONS[:9000], *[{"a": 1}] * 9000, *IMPRESSIONS[9000:]],
        CLICKS,
        False,
    ),
    "a click outage": (IMPRESSIONS, before(CLICKS, 60_000) + after(CLICKS, 280_000), False),
    "clicks that start late": (IMPRESSIONS, after(CLICKS, 260_000), False),
    "clicks that end early": (IMPRESSIONS, before(CLICKS, 40_000), False),
    "a straggler at the very end": ([{"a": 1}, *IMPRESSIONS[1:], IMPRESSIONS[0]], CLICKS, True),
    "one half after the other": (IMPRESSIONS[::2] + IMPRESSIONS[1::2], CLICKS, True),
    "an old stamp in every batch": (
        [event if n % 50 else event | {"timestamp": T0} for n, event in enumerate(IMPRESSIONS)],
        CLICKS,
        True,
    ),
}


@pytest.mark.parametrize("options", [(), ("--from", T0 + 20_000, "--epochs", 2)], ids=["whole", "from"])
@pytest.mark.parametrize(("impressions", "clicks", "needs_sorting"), CASES.values(), ids=CASES)
def test_the_result_and_the_warnings_are_those_of_sorting(
    impressions, clicks, needs_sorting, options, tmp_path, monkeypatch
):
    monkeypatch.setattr(lines, "_BLOCK_BYTES", 2**15)
    monkeypatch.setattr(streaming, "_AHEAD_BYTES", 2**16)
    monkeypatch.setattr(streaming, "_BATCH_ROWS", 300)
    sorted_streams, sort = [], history.SortedStream
    monkeypatch.setattr(history, "SortedStream", lambda batches: sorted_streams.append(1) or sort(batches))
    files = {"--impressions": impressions, "--clicks": clicks}
    arguments = [
        part for flag, events in files.items() for part in (flag, write_lines(tmp_path / flag, events))
    ]

    def outcome(*more):
        result = invoke("--json", *arguments, *options, *more)
        warnings = [json.loads(line)["event"] for line in result.stderr.splitlines() if line.startswith("{")]
        return json.loads(result.stdout), warnings

    streamed = outcome()
    # The clicks are sorted in each attempt.
    assert len(sorted_streams) == (3 if needs_sorting else 1)
    assert streamed == outcome("--labels-out", tmp_path / "labels")
