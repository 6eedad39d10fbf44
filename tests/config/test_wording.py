import pytest

from ftrl_stream.config import load_settings
from ftrl_stream.config.units import format_time
from ftrl_stream.errors import SettingsError
from ftrl_stream.events import BEGINNING, END


def test_every_time_can_be_written():
    assert {format_time(time_ms) for time_ms in (BEGINNING, BEGINNING // 2, -(10**14))} == {"the beginning"}
    assert {format_time(time_ms) for time_ms in (END, 10**15)} == {"the end"}


def test_a_bad_entry_of_a_table_is_told_what_an_entry_may_be():
    with pytest.raises(SettingsError, match=r'it must be one of .*"log".*bucket edges'):
        load_settings(None, {}, ["features.fields.bid=logg"])
