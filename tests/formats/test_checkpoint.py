"""Checkpoints outlive the release, and the spelling of the settings, that wrote them."""

import pytest

from ftrl_stream.config import Settings, parse_settings
from ftrl_stream.events import Messages, Texts
from ftrl_stream.features.scanner import Scanner
from ftrl_stream.formats.checkpoint import CHECKPOINT, Place, decode_checkpoint
from ftrl_stream.join.core import Join, Span
from ftrl_stream.training.learner import Learner
from ftrl_stream.training.resuming import check_settings
from tests.kafka.outside_reader import open_envelope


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
