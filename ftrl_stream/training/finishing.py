"""The last step from a learner's state to what replicas serve."""

from ftrl_stream.config import Settings
from ftrl_stream.events import Messages
from ftrl_stream.formats.checkpoint import Checkpoint
from ftrl_stream.model.snapshot import Snapshot
from ftrl_stream.serving.field_means import field_means


def finish_snapshot(checkpoint: Checkpoint, settings: Settings, recent: list[Messages]) -> Snapshot:
    """Fill in the checkpoint's field means from `recent` impressions, if there are any."""
    snapshot = checkpoint.snapshot()
    if recent:
        checkpoint.field_means = field_means(snapshot.spec, settings.impressions, recent, snapshot.weights)
    return snapshot._replace(field_means=checkpoint.field_means)
