"""What replicas serve."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ftrl_stream.config import FeatureSpec


class Weights(NamedTuple):
    """The non-zero weights, by rising slot. The bias has slot `2**bits`."""

    slots: NDArray[np.uint32]
    values: NDArray[np.float32]


class WeightSource(Protocol):
    """Something that knows each token's weight."""

    @property
    def bias(self) -> float: ...

    def look_up(self, hashes: NDArray[np.int32], count: int, weights: NDArray[np.float64]) -> None: ...


class Snapshot(NamedTuple):
    """A whole model, with all that is needed to score an event as the trainer would."""

    spec: FeatureSpec
    weights: Weights
    field_means: dict[str, float]  # for each field that all recent examples had, its mean share of the logit
    examples: int
    last_example_ms: int | None
    late_share: float = 0.0  # the share of clicks that training missed, and that scoring makes up for
