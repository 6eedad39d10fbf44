"""Looks through a table's first rows for values that a spreadsheet has spelled its own way."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from ftrl_stream.formats.delimited import Layout
from ftrl_stream.formats.expected import Expected
from ftrl_stream.formats.malformed import Unreadable

_WITH_COMMA = re.compile(r"-?\d[\d.,\s]*,\d[\d.]*")
_NUMBER = re.compile(r"([-+]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?)?")
_BOOLEANS = ("TRUE", "True", "FALSE", "False")


def doubts(rows: Iterable[tuple[int, Sequence[str]]], layout: Layout, expected: Expected) -> list[str]:
    """The first doubt of each kind, to go on from the file's name. `rows` come with their lines.

    Raises `Unreadable` where a comma may be a decimal one, and the settings do not say.
    """
    numeric = {name for name in layout.columns if any(fnmatchcase(name, glob) for glob in expected.numbers)}
    found: dict[str, str] = {}
    seen: set[tuple[str, str]] = set()
    for line, cells in rows:
        for name, cell in zip(layout.columns, cells, strict=False):
            if not name or name in expected.fields or (name, cell) in seen:
                continue
            seen.add((name, cell))
            value = cell.strip(" ") if layout.padded else cell
            place = f'has "{value}" in the column "{name}" on line {line}'
            # Spreadsheets separate values with semicolons just where they write a decimal comma.
            may_be_number = name in numeric or layout.delimiter == ";"
            if may_be_number and expected.stream.decimal is None and _WITH_COMMA.fullmatch(value):
                raise Unreadable(
                    f'{place}, which may hold a decimal comma.\nSet {expected.section}.decimal = "," if so, '
                    'or "." to keep such values as text. Thousands separators are not read.'
                )
            if doubt := _doubt(value, name in numeric):
                found.setdefault(doubt, f"{place}. {doubt}")
    return list(found.values())


def _doubt(value: str, is_numeric: bool) -> str | None:
    if is_numeric and not _NUMBER.fullmatch(value):
        return "It is no plain number, though the settings read that column as numbers."
    if value in _BOOLEANS:
        return "Values stay text, so it is not the true or false of a JSON request. Those are in lower case."
    if value != value.strip():
        return "Values stay text, so the spaces around it are part of it."
    return None
