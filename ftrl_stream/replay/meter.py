"""How far a replay has come, for whoever watches it from another thread."""

import threading
import time
from dataclasses import dataclass, field


@dataclass
class Stage:
    name: str
    events: int = 0
    share: float | None = None  # of the stage that is done, where that is known
    started_s: float = field(default_factory=time.monotonic)

    def events_per_s(self, now_s: float) -> float:
        return self.events / max(now_s - self.started_s, 1e-3)

    def left_s(self, now_s: float) -> float | None:
        # A share of a range with no end is so small that no `timedelta` could hold the time left.
        if not self.share or self.share < 1e-6:
            return None
        return (now_s - self.started_s) * max(1 - self.share, 0) / self.share


class Meter:
    def __init__(self) -> None:
        self.stage = Stage("starting")
        self.round = ""  # which of a sweep's reads this is, if there are several
        self.has_learned = False
        # Once this is set, the replay ends after the batches that are under way.
        self.stop = threading.Event()

    def begin(self, name: str) -> Stage:
        self.stage = Stage(self.round + name)
        return self.stage
