"""Prints the advice. Field names come from events, so they are never markup, and never steer a terminal."""

import tomli_w
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ftrl_stream.check.advice import Advice, FieldRow, Level

_STYLES = {Level.OK: "green", Level.NOTE: "cyan", Level.WARNING: "bold yellow", Level.PROBLEM: "bold red"}
_INDENT = 9
_NAME_CHARACTERS = 60


def print_advice(advice: Advice) -> None:
    # Lines are left whole, so that a script can search them and the settings stay valid.
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    if advice.fields:
        Console(width=160).print(_table(advice.fields), "")
    for level in Level:
        for finding in (finding for finding in advice.findings if finding.level is level):
            text = _printable(finding.text).replace("\n", "\n" + " " * _INDENT)
            console.print(Text.assemble((level.ljust(_INDENT), _STYLES[level]), text))
    if advice.changes:
        console.print("\n# Settings to paste", style="bold")
        console.print(_printable(tomli_w.dumps(advice.changes)), end="")


def _table(fields: list[FieldRow]) -> Table:
    table = Table("field", "present", "distinct", "kind", "", box=None, pad_edge=False)
    for column in table.columns[1:3]:
        column.justify = "right"
    for name, presence, distinct, kind, remark in fields:
        shown = _printable(name).replace("\n", "\\n")[:_NAME_CHARACTERS]
        table.add_row(Text(shown), f"{presence:.1%}", f"{distinct:,}", kind, remark)
    return table


def _printable(text: str) -> str:
    """With TOML's escapes for the characters that do not print."""
    return "".join(char if char.isprintable() or char == "\n" else f"\\U{ord(char):08X}" for char in text)
