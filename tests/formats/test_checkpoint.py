"""Checkpoints outlive the release, and the spelling of the settings, that wrote them."""

from pathlib import Path

import pytest

from ftrl_stream.config import Settings, parse_settings
from ftrl_stream.errors import FtrlError
from ftrl_stream.events import Messages, Texts
from ftrl_stream.features.scanner import Scanner
from ftrl_stream.formats.checkpoint import CHECKPOINT, Place, decode_checkpoint, load_checkpoint
from ftrl_stream.join.core import Join, Span
from ftrl_stream.reading.resuming import check_settings
from ftrl_stream.training.learner import Learner
from tests.kafka.outside_reader import open_envelope
from tests.world import World, impression, traffic

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1.checkpoint"


def world_of_the_fixture():
    """The fixture is its checkpoint at 100 s, with a repeated ID, an early stamp and late clicks in it."""
    impressions, clicks = traffic(0, 3000, every_ms=50, delay_ms=4000)
    impressions.insert(100, impression("early", 140_000, site=1))
    impressions.insert(1990, impressions[1960] | {"timestamp": impressions[1990]["timestamp"]})
    model = {"min_rate": 0.02, "expire_after": 700, "correct_late_clicks": True}
    world = World(partitions=(2, 2), model=model, window="3s", grace="1s", lateness="5s", horizon="20s")
    world.impressions.write(impressions)
    world.clicks.write(clicks)
    return world


def test_training_goes_on_from_a_checkpoint_of_format_1():
    checkpoint = load_checkpoint(FORMAT_1)
    assert checkpoint.model.digest() == "244df16ca6de72962461c81853ec865878d0ecd8a4150b2340015fc0034160f5"
    unbroken, resumed = world_of_the_fixture(), world_of_the_fixture()
    resumed.saved = FORMAT_1.read_bytes(), 0
    expected, summary = unbroken.finish(ended=True), resumed.finish(ended=True)
    assert resumed.labels == unbroken.labels[checkpoint.quality.examples :]
    # The fixture may come from a CPU that rounds `exp` another way.
    assert resumed.probabilities == pytest.approx(unbroken.probabilities[checkpoint.quality.examples :])
    assert (summary.examples, summary.dropped) == (expected.examples, expected.dropped)
    assert resumed.join.measure_late_share() == unbroken.join.measure_late_share() > 0


def test_a_newer_checkpoint_is_refused_by_its_format():
    with pytest.raises(FtrlError, match="format 2"):
        decode_checkpoint(CHECKPOINT._replace(format=2).pack({}))


def checkpoint_with(settings):
    join = Join(settings.join, Span()).state()
    place = Place(settings.impressions, settings.clicks, settings.join, join, positions=None)
    return Learner(settings.feature_spec(), settings.model).checkpoint(place)


def test_a_checkpoint_from_before_a_setting_existed_opens_with_its_default():
    settings = Settings()
    content = open_envelope(CHECKPOINT.pack(checkpoint_with(settings)), b"CKPT")
    content["settings"] = content["spec"]["features"] = content["place"]["settings"] = {}
    content["place"] |= {name: {"topic": name} for name in ("impressions", "clicks")}
    opened = decode_checkpoint(CHECKPOINT.pack(content))
    assert (opened.settings, opened.spec) == (settings.model, settings.feature_spec())
    assert opened.place.settings == settings.join
    check_settings(opened, settings)


@pytest.mark.parametrize("fields", [{"a*": "log", "*b": "text"}, {"*": "log", "ab": "numeric", "a?": "text"}])
def test_the_order_of_kinds_changes_no_token_and_refuses_no_checkpoint(fields):
    before, now = (
        parse_settings({"features": {"bits": 8, "fields": each}})
        for each in (fields, dict(reversed(fields.items())))
    )
    check_settings(decode_checkpoint(CHECKPOINT.pack(checkpoint_with(before))), now)
    event = Messages(Texts.of([b'{"ab": 12, "ac": 12}']))
    first, second = (Scanner(each.feature_spec()).scan(event).hashes.tolist() for each in (before, now))
    assert first == second
