"""Puts into words which values a setting's type allows."""

from typing import Any

from msgspec import inspect


def allowed_by(annotation: Any) -> str:
    """Goes on from "it must be"."""
    return _words(inspect.type_info(annotation))


def _words(kind: inspect.Type) -> str:
    match kind:
        case inspect.Metadata(extra_json_schema={"description": str(description)}):
            return description
        case inspect.Metadata():
            return _words(kind.type)
        case inspect.UnionType():
            return ", or ".join(_words(each) for each in kind.types if not isinstance(each, inspect.NoneType))
        case inspect.LiteralType():
            return "one of " + ", ".join(f'"{value}"' for value in kind.values)
        case inspect.DictType():
            return f"a table, each entry being {_words(kind.value_type)}"
        case inspect.BoolType():
            return "true or false"
        case inspect.IntType() | inspect.FloatType():
            number = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
            return number if kind.le is None else f"{number} from {kind.ge:g} to {kind.le:g}"
    return "a text"
