"""The click-outage guard. Impressions come every 10 ms, and the delays of clicks fill the window."""

import pytest

from tests.world import T0, World, click, replayed, traffic

SETTINGS = {"window": "10s", "grace": "1s", "lateness": "5s", "idle": "3s"}
START_MS, END_MS = 100_000, 200_000
IMPRESSIONS, CLICKS = traffic(1, 32_000, delay_ms=10_000)


def between(events, start_ms, end_ms):
    return [event for event in events if start_ms <= event["timestamp"] - T0 < end_ms]


def without(start_ms, end_ms):
    return between(CLICKS, 0, start_ms) + between(CLICKS, end_ms, 10**9)


def live(clicks, seed=0):
    world = World(seed, partitions=(2, 3), batch=1000, tick_s=0.5, **SETTINGS)
    world.impressions.write_live(IMPRESSIONS)
    world.clicks.write_live(clicks)
    return world


def calibration_after(world, start_ms):
    """Over the 10,000 impressions stamped from `start_ms` on."""
    names = {event["impression_id"] for event in between(IMPRESSIONS, start_ms, start_ms + 100_000)}
    pairs = [
        (label, p)
        for (name, label), p in zip(world.labels, world.probabilities, strict=True)
        if name in names
    ]
    assert len(pairs) > 9900
    return sum(p for _, p in pairs) / sum(label for label, _ in pairs)


@pytest.fixture(scope="module")
def whole():
    return replayed(IMPRESSIONS, CLICKS, 310_000, **SETTINGS)


@pytest.mark.parametrize("start_ms", [0, START_MS])
def test_a_backlog_of_clicks_loses_nothing(whole, start_ms):
    world = live(between(CLICKS, 0, start_ms))
    world.start(until_ms=310_000).run(END_MS / 1000)
    assert world.join.pending_impressions < 2000
    # The backlog reaches one partition two seconds before the others.
    backlog = between(CLICKS, start_ms, END_MS + 2000)
    world.clicks.write(backlog[0::2], partition=0, at_s=world.now_s + 0.1)
    world.clicks.write(backlog[1::2], partition=1, at_s=world.now_s + 2)
    for event in between(CLICKS, END_MS + 2000, 10**9):
        world.clicks.write([event], at_s=max((event["timestamp"] - T0) / 1000, world.now_s + 2))
    world.run(1000)
    assert world.learner.summary(world.join.dropped()) == whole[1]


@pytest.mark.parametrize("start_ms", [0, START_MS])
def test_lost_clicks_leave_the_model_calibrated(whole, start_ms):
    world, summary = replayed(IMPRESSIONS, without(start_ms, END_MS), 310_000, **SETTINGS)
    assert calibration_after(world, END_MS) == pytest.approx(calibration_after(whole[0], END_MS), rel=0.1)
    expected = len(between(IMPRESSIONS, start_ms - 10_000, END_MS))
    assert summary.dropped["impressions"]["click_outage"] == pytest.approx(expected, abs=50)
    world.assert_books_balance()


@pytest.mark.parametrize("start_ms", [0, START_MS])
def test_an_outage_is_the_same_live_and_across_crashes(start_ms):
    clicks = without(start_ms, END_MS)
    assert (
        live(clicks).finish(0.02, until_ms=310_000) == replayed(IMPRESSIONS, clicks, 310_000, **SETTINGS)[1]
    )


def test_clicks_that_never_resume_leave_the_model_of_one_window_before():
    clicks = between(CLICKS, 0, START_MS)
    before = replayed(IMPRESSIONS, CLICKS, clicks[-1]["timestamp"] - T0 - 10_000, **SETTINGS)[1]
    assert replayed(IMPRESSIONS, clicks, **SETTINGS)[1].digest == before.digest
    assert live(clicks).start().run(500).learner.model.digest() == before.digest


def test_a_stretch_whose_clicks_match_nothing_is_not_learned():
    lost = {event["impression_id"] for event in between(IMPRESSIONS, START_MS, END_MS)}
    clicks = [event | {"impression_id": "x"} if event["impression_id"] in lost else event for event in CLICKS]
    world, summary = replayed(IMPRESSIONS, clicks, 310_000, **SETTINGS)
    assert not lost & {name for name, _ in world.labels}
    assert summary.dropped["impressions"]["click_outage"] < len(lost) + 50
    assert live(clicks).finish(0.02, until_ms=310_000) == summary


def test_a_real_tenfold_drop_in_the_click_rate_is_learned():
    clicks = between(CLICKS, 0, START_MS) + between(CLICKS, START_MS, 10**9)[::10]
    assert replayed(IMPRESSIONS, clicks, **SETTINGS)[1].examples == len(IMPRESSIONS)


def test_thin_traffic_is_no_outage():
    night = [
        event | {"timestamp": T0 + 400_000 + index * 60_000} for index, event in enumerate(IMPRESSIONS[:300])
    ]
    clicks = CLICKS + [click(event["impression_id"], event["timestamp"] - T0 + 5) for event in night[::40]]
    assert replayed(IMPRESSIONS + night, clicks, **SETTINGS)[1].examples == len(IMPRESSIONS) + len(night)


def test_clicks_stamped_in_whole_seconds_are_no_outage():
    impressions, clicks = traffic(0, 20_000, every_ms=1, rate=0.4)
    clicks = [event | {"timestamp": event["timestamp"] // 1000 * 1000} for event in clicks]
    assert replayed(impressions, clicks, **SETTINGS)[1].examples == len(impressions)


def test_with_fewer_than_200_clicks_there_is_no_outage():
    assert replayed(IMPRESSIONS, CLICKS[:199], **SETTINGS)[1].examples == len(IMPRESSIONS)
    assert live(CLICKS[-199:]).finish(until_ms=320_000).examples == len(IMPRESSIONS)


def test_one_stray_match_does_not_let_the_rest_of_a_stretch_through():
    lost = {event["impression_id"] for event in between(IMPRESSIONS, START_MS, END_MS)}
    stray = between(CLICKS, 165_000, END_MS)[0]["impression_id"]
    clicks = [
        event | {"impression_id": "x"} if event["impression_id"] in lost - {stray} else event
        for event in CLICKS
    ]
    world, summary = replayed(IMPRESSIONS, clicks, 310_000, **SETTINGS)
    assert lost & {name for name, _ in world.labels} == {stray}
    assert live(clicks).finish(0.02, until_ms=310_000) == summary


def test_counting_ahead_of_sparse_clicks_forgets_what_is_past():
    impressions, clicks = traffic(0, 4000, every_ms=250, rate=0.1)
    world = World(window="60s", grace="1s", idle="2s", spare=5, tick_s=1)
    world.impressions.write_live(impressions)
    world.clicks.write_live(clicks)
    assert len(world.start().run(990).feeder._scout.census.seconds) < 700
