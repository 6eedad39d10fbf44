"""A short cut for `flatten` through the commonest members of an object.

Finding a key's end, and only then the value's, makes the processor wait twice for memory.
Here one look at 64 bytes finds both.
"""

from numpy import uint64

from ftrl_stream.events import Array
from ftrl_stream.features.limits import MAX_NAME_BYTES, MAX_TEXT_BYTES, MAX_VALUES
from ftrl_stream.features.memory import (
    WINDOW,
    append,
    byte,
    lowest_bit,
    packed,
    put,
    short_word,
    wide,
    within,
)
from ftrl_stream.features.numbers import ZERO, trim_string
from ftrl_stream.features.strings import BACKSLASH, QUOTE
from ftrl_stream.features.workspace import EMPTY, NO_ITEM, NUMBER, STRING, Record
from ftrl_stream.jit import inline

EQUALS, COMMA, _SPACE, _NINE = b"=, 9"
NULL, _KEY_END = packed("null"), packed('":')


@inline
def _skip_blanks(text: Array, at: int) -> int:
    while byte(text, at) == _SPACE:
        at += 1
    return at


@inline
def add_leaf(
    text: Array, leaf: Record, spans: tuple[int, int, int, int], item_of: int, lists: int, holds: int
) -> None:
    leaf["start"], leaf["value"], leaf["end"], leaf["written_end"] = spans
    leaf["item_of"], leaf["lists"], leaf["type"], leaf["hidden"] = item_of, lists, holds, False
    # Readers of numbers and times stop at this byte.
    put(text, spans[3], 0)


@inline
def read_plain_members(
    text: Array, at: int, out: int, parent: tuple[int, int, int], leaves: Array, count: int
) -> tuple[int, int, int]:
    """Read each `"key":value,` whose value is null, digits or a short ASCII string without escapes.

    Stops before anything else, and refuses nothing. Returns the new `at`, `out` and `count`.
    """
    prefix, prefix_end, lists = parent
    if prefix_end - prefix + WINDOW > MAX_NAME_BYTES:
        return at, out, count
    while count < MAX_VALUES and out < MAX_TEXT_BYTES - MAX_NAME_BYTES and byte(text, at) == QUOTE:
        key = at + 1
        stops = (
            ~within(text, key, 0x20, 0x7F)
            | within(text, key, QUOTE, QUOTE)
            | within(text, key, BACKSLASH, BACKSLASH)
        )
        key_end = key + lowest_bit(stops)
        if short_word(text, key_end, 2) != _KEY_END:
            break
        first = _skip_blanks(text, key_end + 2)
        if first + 1 - key >= WINDOW:
            break
        if byte(text, first) == QUOTE:
            first += 1
            size = lowest_bit(stops >> uint64(first - key))
            if byte(text, first + size) != QUOTE:
                break
            after, holds = first + size + 1, STRING if size else EMPTY
        elif short_word(text, first, 4) == NULL:
            size, after, holds = 0, first + 4, EMPTY
        else:
            size = lowest_bit(~within(text, key, ZERO, _NINE) >> uint64(first - key))
            if (size == 0) | ((size > 1) & (byte(text, first) == ZERO)):
                break
            after, holds = first + size, NUMBER
        if size == WINDOW or byte(text, after) != COMMA:
            break
        start = out
        if prefix_end:
            out = append(text, out, prefix, prefix_end)
        value = append(text, out, key, key_end) + 1
        put(text, value - 1, EQUALS)
        out = append(text, value, first, first + size)
        end = trim_string(text, value, out) if holds == STRING else out
        add_leaf(text, leaves[uint64(count)], (start, value, end, out), wide(NO_ITEM), lists, holds)
        at, out, count = _skip_blanks(text, after + 1), out + 1, count + 1
    return at, out, count
