"""What a trainer tells its metrics."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ftrl_stream.join.core import Join
from ftrl_stream.model.quality import Quality


class TrainerStatus(NamedTuple):
    quality: Quality
    join: Join
    downsampled: int
    in_outage: bool


class Published(NamedTuple):
    version: int
    size_bytes: int
    at_s: float


@dataclass
class PublishingStatus:
    """The kinds of publication are "full", "delta" and "checkpoint"."""

    latest: dict[str, Published] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    withheld: Counter[str] = field(default_factory=Counter)
    withheld_for: str | None = None
    nonzero_weights: int = 0
    used_slots: int = 0

    def record(self, kind: str, version: int, size_bytes: int, at_s: float) -> None:
        self.latest[kind] = Published(version, size_bytes, at_s)
        self.counts[kind] += 1
