"""Which files a path, a glob or a folder stands for."""

import glob
from collections.abc import Iterator
from pathlib import Path

STANDARD_INPUT = Path("-")


def find_files(pattern: str) -> list[Path]:
    """In the order of their names. What jobs leave beside their output counts only if it is named in full."""
    if (path := Path(pattern)) == STANDARD_INPUT:
        return [path]
    if path.exists():
        return list(_within(path))
    matches = map(Path, sorted(glob.glob(pattern, recursive=True)))  # noqa: PTH207
    wanted = (match for match in matches if path.name.startswith(("_", ".")) or _is_data(match))
    # `**` matches a folder as well as its files.
    return list(dict.fromkeys(file for match in wanted for file in _within(match)))


def _within(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for child in sorted(filter(_is_data, path.iterdir())):
        yield from _within(child)


def _is_data(path: Path) -> bool:
    is_marker = path.name.startswith("_") and "=" not in path.name
    return not (is_marker or path.name.startswith(".") or path.name.endswith((".crc", "_$folder$")))
