"""How far the streams have been read, in event time."""

from enum import Enum, auto
from typing import NamedTuple

from ftrl_stream.config import JoinSettings
from ftrl_stream.events import END


class Flow(Enum):
    FLOWING = auto()
    IDLE = auto()  # no partition holds time back, but records may come again
    ENDED = auto()


class Watermark(NamedTuple):
    """Every record of a stream whose turn is before `until_ms` has been read."""

    until_ms: int
    flow: Flow


ENDED = Watermark(END, Flow.ENDED)


class Progress(NamedTuple):
    impressions: Watermark
    clicks: Watermark
    is_quiet: bool = False  # both streams are idle, and nothing arrives
    clicks_lost_from_ms: int = END  # the last click's time, once a stalled click topic has been given up

    def closed_ms(self, settings: JoinSettings) -> int:
        """As far as the clicks go, the impressions before this time can be labelled."""
        return END if self.clicks.until_ms == END else self.clicks.until_ms - settings.window_ms
