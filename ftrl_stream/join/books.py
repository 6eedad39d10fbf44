"""What became of each record."""

from collections import Counter

import numpy as np
from msgspec import Struct, field

from ftrl_stream.events import Array, Reason

_MOST_TURNS = 100_000  # for each reason. The drops of older ones count as lying within any run.


class Books(Struct):
    """For one stream: read = used + dropped + what the join still holds."""

    read: int = 0
    used: int = 0  # impressions that became examples; clicks that matched
    dropped: dict[str, int] = field(default_factory=dict)

    def settled(self) -> "Books":
        """These books, less the records whose fate is still open."""
        return Books(self.used + sum(self.dropped.values()), self.used, self.dropped)

    def drop(self, reason: Reason, count: int) -> None:
        if count:
            name = reason.name.lower()
            self.dropped[name] = self.dropped.get(name, 0) + count

    def drop_rows(self, rows: Array) -> Array:
        """Count the rows that carry a reason. Returns a mask of the others."""
        kept: Array = rows["reason"] == Reason.NONE
        if not kept.all():
            for reason, count in enumerate(np.bincount(rows["reason"]).tolist()[1:], start=1):
                self.drop(Reason(reason), count)
        return kept


class RecentDrops(Struct):
    """Bad records by reason and turn. They are booked when read, which may be past where a run will end."""

    counts: dict[str, dict[int, int]] = field(default_factory=dict)

    def add(self, rows: Array) -> None:
        for reason in np.unique(rows["reason"]).tolist():
            by_turn = self.counts.setdefault(Reason(reason).name.lower(), {})
            turns_ms, counts = np.unique(rows["turn_ms"][rows["reason"] == reason], return_counts=True)
            for turn_ms, count in zip(turns_ms.tolist(), counts.tolist(), strict=True):
                by_turn[turn_ms] = by_turn.get(turn_ms, 0) + count
            # While nothing valid comes, no time passes that would let the old ones go.
            if len(by_turn) > _MOST_TURNS:
                for turn_ms in sorted(by_turn)[: -_MOST_TURNS // 2]:
                    del by_turn[turn_ms]

    def since(self, start_ms: int) -> "RecentDrops":
        return RecentDrops(
            {
                name: {turn_ms: count for turn_ms, count in by_turn.items() if turn_ms >= start_ms}
                for name, by_turn in self.counts.items()
            }
        )

    def by_reason(self) -> Counter[str]:
        return Counter({name: sum(by_turn.values()) for name, by_turn in self.counts.items()})
