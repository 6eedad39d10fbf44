"""Where a replay leaves its results."""

from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from ftrl_stream.events import Array, Events
from ftrl_stream.formats.destinations import Destination, check_destinations


class Outputs(NamedTuple):
    save: Path | None = None
    labels_out: Path | None = None
    report: Path | None = None
    publish: bool = False

    def check(self, inputs: Sequence[Path]) -> None:
        """Raises `SettingsError` now, for what would fail or destroy something after hours of work."""
        destinations = [
            Destination("--save", self.save, is_model=True),
            Destination("--labels-out", self.labels_out),
            Destination("--report", self.report),
        ]
        check_destinations(destinations, inputs)


class _Label(msgspec.Struct, gc=False):
    id: str | list[str] | None
    label: int
    probability: float


def write_labels(file: BinaryIO, examples: Events, probabilities: Array) -> None:
    ids = [parts if len(parts) > 1 else parts[0] or None for parts in examples.id_parts()]
    lines = map(_Label, ids, examples.rows["label"].tolist(), probabilities.tolist())
    file.write(msgspec.json.Encoder().encode_lines(lines))
