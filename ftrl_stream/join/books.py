"""What became of each record."""

import numpy as np
from msgspec import Struct, field

from ftrl_stream.events import Array, Reason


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
