"""Where a replay leaves its results."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from ftrl_stream.errors import SettingsError
from ftrl_stream.events import Array, Events


class Outputs(NamedTuple):
    save: Path | None = None
    labels_out: Path | None = None
    report: Path | None = None
    publish: bool = False

    def check(self, inputs: Sequence[Path]) -> None:
        """Raises `SettingsError` now, for what would fail or destroy something after hours of work."""
        options = {"--save": self.save, "--labels-out": self.labels_out, "--report": self.report}
        taken = {_identity(path): "an input" for path in inputs}
        for option, path in options.items():
            if path is None:
                continue
            if owner := taken.get(_identity(path)):
                raise SettingsError(f"{option} {path} would overwrite {owner}. Choose another name.")
            taken[_identity(path)] = f"the file of {option}"
            if not path.parent.is_dir():
                raise SettingsError(f"{option} {path}: there is no folder {path.parent}. Create it first.")
            # A model is written beside its file and then renamed, which would replace a pipe or a device.
            if option == "--save" and path.exists() and not path.is_file():
                raise SettingsError(f"--save {path} is not an ordinary file. Choose another name.")
            if not os.access(path if path.exists() and option != "--save" else path.parent, os.W_OK):
                raise SettingsError(f"{option} {path} cannot be written. Choose another place.")


def _identity(path: Path) -> object:
    """The same for all names and links of a file."""
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else path.resolve()


class _Label(msgspec.Struct, gc=False):
    id: str | list[str] | None
    label: int
    probability: float


def write_labels(file: BinaryIO, examples: Events, probabilities: Array) -> None:
    ids = [parts if len(parts) > 1 else parts[0] or None for parts in examples.id_parts()]
    lines = map(_Label, ids, examples.rows["label"].tolist(), probabilities.tolist())
    file.write(msgspec.json.Encoder().encode_lines(lines))
