"""Keeps a model that has clearly gone wrong away from the replicas."""

from collections import deque
from collections.abc import Iterable
from itertools import starmap

import numpy as np

from ftrl_stream.model.quality import Sums
from ftrl_stream.model.snapshot import Weights

# Recent examples are the last ones that hold this many positives. With fewer there is no evidence yet.
RECENT_POSITIVES = 200
WORST_NORMALIZED_ENTROPY = 1.15

NO_POSITIVE, NOT_FINITE, HIGH_LOGLOSS = REASONS = ("no_positive", "not_finite", "high_logloss")
HINTS = {
    NO_POSITIVE: "no click has matched yet; if this lasts, run `ftrl-stream check`",
    NOT_FINITE: "look at the numeric fields, then resume from an earlier checkpoint",
    HIGH_LOGLOSS: "the traffic or its labels have changed, or model.alpha is too high",
}


class Gate:
    """Judges by recent examples alone, so it opens again by itself and forgets a model's youth."""

    def __init__(self, total: Sums, marks: Iterable[Iterable[float]] = ()) -> None:
        """With the `marks` of an earlier gate, this one judges as that did."""
        self._marks = deque(starmap(Sums, marks)) or deque([total])
        self._total = total

    @property
    def marks(self) -> list[Sums]:
        return list(self._marks)

    def observe(self, total: Sums) -> None:
        """Call this after every batch, with the sums over all examples."""
        self._total = total
        if total.positives > self._marks[-1].positives:
            self._marks.append(total)
        while len(self._marks) > 1 and total.positives - self._marks[1].positives >= RECENT_POSITIVES:
            self._marks.popleft()

    def objection(self) -> str | None:
        """Why the model's measures speak against publishing it, if they do."""
        if not self._total.positives:
            return NO_POSITIVE
        recent = Sums(*(now - then for now, then in zip(self._total, self._marks[0], strict=True)))
        entropy = recent.normalized_entropy
        is_bad = entropy is not None and not entropy <= WORST_NORMALIZED_ENTROPY
        return HIGH_LOGLOSS if is_bad and recent.positives >= RECENT_POSITIVES else None


def objection_to(weights: Weights) -> str | None:
    return None if np.isfinite(weights.values).all() else NOT_FINITE
