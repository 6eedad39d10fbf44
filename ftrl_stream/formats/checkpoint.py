"""What training needs to go on. A saved model is a checkpoint in a file."""

from pathlib import Path

from msgspec import Struct

from ftrl_stream.config import (
    ClickSettings,
    FeatureSpec,
    ImpressionSettings,
    JoinSettings,
    ModelSettings,
)
from ftrl_stream.errors import CorruptError
from ftrl_stream.formats.codec import Envelope, read_whole, write_whole
from ftrl_stream.formats.snapshot import SNAPSHOT
from ftrl_stream.join.core import JoinState
from ftrl_stream.join.trail import Position
from ftrl_stream.model.ftrl import FtrlState
from ftrl_stream.model.quality import Quality
from ftrl_stream.model.snapshot import Snapshot

CHECKPOINT = Envelope("checkpoint", b"CKPT", format=1)


class TopicPosition(Struct):
    topic_id: str | None  # tells a re-created topic from the one that these offsets belong to
    partitions: dict[int, Position]


class Place(Struct):
    """Where in the streams the model stands. One that was learned from files has no positions."""

    impressions: ImpressionSettings
    clicks: ClickSettings
    settings: JoinSettings
    join: JoinState
    positions: tuple[TopicPosition, TopicPosition] | None  # of the impressions and of the clicks


class Checkpoint(Struct):
    spec: FeatureSpec
    settings: ModelSettings
    model: FtrlState
    quality: Quality
    field_means: dict[str, float]
    downsampled: int = 0
    place: Place | None = None  # none after labelled rows
    late_share: float | None = None

    @property
    def served_late_share(self) -> float:
        return (self.late_share or 0.0) if self.settings.correct_late_clicks else 0.0

    def snapshot(self) -> Snapshot:
        weights = self.model.weights(self.settings)
        quality = self.quality
        return Snapshot(
            self.spec, weights, self.field_means, quality.examples, quality.newest_ms, self.served_late_share
        )


def decode_checkpoint(data: bytes) -> Checkpoint:
    """Raises `CorruptError` for damaged data, and `FtrlError` for a format newer than ours."""
    checkpoint = CHECKPOINT.unpack(data, Checkpoint)
    model = checkpoint.model
    if not len(model.slots) == len(model.z) == len(model.n) or (
        model.slots.max(initial=0) > 2**checkpoint.spec.features.bits
    ):
        raise CorruptError("The checkpoint's slots do not fit its features.")
    return checkpoint


def load_checkpoint(path: Path) -> Checkpoint:
    """Raises `FtrlError`."""
    data = read_whole(path)
    if not CHECKPOINT.holds(data):
        kind = "an exported snapshot, which can only predict" if SNAPSHOT.holds(data) else "not a saved model"
        raise CorruptError(
            f"{path} is {kind}.\nTo learn on, give a file from `replay --save` or `Model.save`."
        )
    try:
        return decode_checkpoint(data)
    except CorruptError as error:
        raise CorruptError(f"{path}: {error}") from None


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    write_whole(path, CHECKPOINT.pack(checkpoint))
