"""Rows as named columns, the form in which a checkpoint holds them. It outlives changes to a row's layout."""

from collections.abc import Collection
from typing import Any

import numpy as np

from ftrl_stream.events import ROW, Array, Events

Columns = dict[str, Array]


def to_columns(rows: Array, leave_out: Collection[str] = ()) -> Columns:
    return {name: rows[name].copy() for name in rows.dtype.names or () if name not in leave_out}


def from_columns(columns: Columns, dtype: np.dtype[Any]) -> Array:
    rows = np.zeros(len(columns["id_hash"]), dtype)
    for name in columns.keys() & set(dtype.names or ()):
        rows[name] = columns[name]
    return rows


def store_events(events: Events) -> Columns:
    return to_columns(events.rows, leave_out=("message", "lead_s")) | {
        "hashes": events.hashes,
        "values": events.values,
        "ids": events.ids,
    }


def restore_events(columns: Columns) -> Events:
    return Events(from_columns(columns, ROW), columns["hashes"], columns["values"], columns["ids"])
