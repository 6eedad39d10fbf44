"""How far the streams have been read."""

from enum import Enum, auto
from typing import NamedTuple


class Flow(Enum):
    FLOWING = auto()
    SILENT = auto()  # every partition is idle, but records may come again
    ENDED = auto()


class Reach(NamedTuple):
    """Every record of a stream whose turn is before `until_ms` has been read."""

    until_ms: int
    flow: Flow


class Progress(NamedTuple):
    impressions: Reach
    clicks: Reach
    counted: Reach  # how far impressions have been counted, which a scout may do ahead of their reader
    caught_up: bool = True  # whether that count has reached the head of the topic

    @property
    def quiet(self) -> bool:
        """Nothing is arriving at all."""
        return Flow.FLOWING not in (self.clicks.flow, self.counted.flow)
