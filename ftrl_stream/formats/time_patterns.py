"""Finds the `time_format` that people's own spellings of a time need."""

from collections.abc import Sequence
from datetime import datetime

_DAYS = ("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y")
_PLAIN_DAYS = ("%Y/%m/%d", "%Y-%m-%d", "%d %b %Y")
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")


def patterns_for(texts: Sequence[str]) -> list[str]:
    """Those that fit all of `texts`. They are proposed and never tried unasked, as 01/02/2026 fits two."""
    patterns = (day + clock for day in _DAYS + _PLAIN_DAYS for clock in _CLOCKS)
    return [pattern for pattern in patterns if texts and all(_fits(text, pattern) for text in texts)]


def _fits(text: str, pattern: str) -> bool:
    try:
        datetime.strptime(text, pattern)
    except ValueError:
        return False
    return True
