"""What replicas serve."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftrl_stream.config import FeatureSpec


class Weights(NamedTuple):
    """The non-zero weights, by rising slot. The bias has slot `2**bits`."""

    slots: NDArray[np.uint32]
    values: NDArray[np.float32]


class Snapshot(NamedTuple):
    """A whole model, with all that is needed to score an event as the trainer would."""

    spec: FeatureSpec
    weights: Weights
    field_means: dict[str, float]  # for each field that all recent examples had, its mean share of the logit
    examples: int
    last_example_ms: int | None
    late_share: float = 0.0  # the share of clicks that training missed, and that scoring makes up for
