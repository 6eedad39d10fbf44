"""The coins by which negatives are sampled, for rows that have no ID to take one from."""

import numpy as np

from ftrl_stream.events import Events


def toss_coins(examples: Events, first_position: int) -> None:
    """Rows without an ID are sampled by their position, mixed as in SplitMix64."""
    without_id = np.flatnonzero(examples.rows["id_hash"] == 0)
    mixed = (without_id + first_position + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    examples.rows["coin"][without_id] = mixed >> np.uint64(32)
