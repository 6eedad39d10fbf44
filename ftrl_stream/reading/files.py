"""Events from files: labelled rows in file order, or one side of the join sorted as a whole."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ftrl_stream.events import BEGINNING, END, Array, Events, Messages, Reason, Texts
from ftrl_stream.formats.files import read_file
from ftrl_stream.formats.finding import name_of
from ftrl_stream.join.partitions import Partition
from ftrl_stream.join.progress import Flow, Reach
from ftrl_stream.logs import log
from ftrl_stream.reading.ahead import map_ahead
from ftrl_stream.reading.feeder import Arrivals
from ftrl_stream.reading.intake import Intake
from ftrl_stream.reading.shelf import MEMORY_BYTES, Shelf, Ticket

_RUN_BYTES = 192 * 2**20
_PIECE_ROWS = 8192
_MOST_OVERLAPPING = 3
_ROW_NUMBER = "file:row"
_DIGITS = 20
_SHOWN_OF_EACH_REASON = 3


def scan_files(
    paths: Sequence[Path], intake: Intake, progress: Callable[[int], None] = lambda _: None
) -> Iterator[Events]:
    """`progress` is told how many more bytes of the files, as they are stored, have been read.

    Raises `FtrlError` if a file is damaged, or if it is unclear how to read it.
    """
    shown: Counter[int] = Counter()
    scans = map_ahead(lambda part: (*part, intake.scan(part[1])), _read(paths, intake, progress))
    for path, messages, lines, events in scans:
        intake.note(messages, events)
        reasons = events.rows["reason"]
        for reason in set(reasons[reasons != 0].tolist()) - {Reason.FILTERED}:
            for index in events.rows["message"][reasons == reason][: _SHOWN_OF_EACH_REASON - shown[reason]]:
                shown[reason] += 1
                cause = intake.explainer.record(Reason(reason), messages.values.item(index))
                log.warning(
                    f"{name_of(path)}: line {lines[index]} {cause}.", dropped_as=Reason(reason).name.lower()
                )
        yield events


def _read(
    paths: Sequence[Path], intake: Intake, progress: Callable[[int], None]
) -> Iterator[tuple[Path, Messages, Array]]:
    rows = told_bytes = 0

    def reached(file_bytes: int) -> None:
        nonlocal told_bytes
        progress(file_bytes - told_bytes)
        told_bytes = file_bytes

    for path in paths:
        told_bytes = 0
        for texts, lines in read_file(path, intake.explainer.expected, reached):
            keys = _numbers(rows + 1, len(lines)) if _ROW_NUMBER in intake.stream.id_field else None
            rows += len(lines)
            if len(lines):
                yield path, Messages(texts, keys), lines


def _numbers(first: int, count: int) -> Texts:
    """Row numbers reach the scanner in the place of Kafka's keys."""
    digits = np.arange(first, first + count).astype(f"S{_DIGITS}")
    starts = np.arange(count) * _DIGITS
    return Texts(digits.view(np.uint8), starts, starts + np.strings.str_len(digits))


class _Piece(NamedTuple):
    first_ms: int
    ticket: Ticket


class SortedStream:
    """Cuts events into pieces that each cover a short time, and serves those by their first time.

    The join orders whatever it holds, so that is all the merging that an external sort needs.
    Pieces that do not fit in memory wait in a temporary file.
    """

    partitions: Iterable[Partition] = ()

    def __init__(self, batches: Iterable[Events], memory_bytes: int = MEMORY_BYTES) -> None:
        self._shelf, self._next, self._is_scout = Shelf(memory_bytes), 0, False
        self._pieces: list[_Piece] = []
        run, run_bytes = [], 0
        for events in batches:
            valid = events.rows["reason"] == Reason.NONE
            if not valid.all():
                self._keep(Events.concatenate([events.take(~valid)]), BEGINNING)
                events = Events.concatenate([events.take(valid)])
            if len(events):
                run.append(events)
                run_bytes += events.size_bytes
            if run_bytes > min(_RUN_BYTES, memory_bytes):
                self._keep_run(run)
                run, run_bytes = [], 0
        self._keep_run(run)
        self._pieces.sort(key=lambda piece: piece.first_ms)

    @property
    def caught_up(self) -> bool:
        return self._next == len(self._pieces)

    @property
    def reach(self) -> Reach:
        return (
            Reach(END, Flow.ENDED)
            if self.caught_up
            else Reach(self._pieces[self._next].first_ms, Flow.FLOWING)
        )

    def look(self, forget_ms: int) -> None:
        """Files do not change."""

    def read(self, wait: bool) -> Arrivals | None:
        if self.caught_up:
            return None
        self._next += 1
        return Arrivals(self._shelf.get(self._pieces[self._next - 1].ticket))

    def scout(self) -> "SortedStream":
        scout = copy(self)
        scout._is_scout = True
        return scout

    def close(self) -> None:
        if not self._is_scout:
            self._shelf.close()

    def _keep_run(self, run: list[Events]) -> None:
        firsts_ms = np.sort([batch.rows["turn_ms"].min() for batch in run])
        lasts_ms = np.sort([batch.rows["turn_ms"].max() for batch in run])
        if (firsts_ms[_MOST_OVERLAPPING:] < lasts_ms[:-_MOST_OVERLAPPING]).any():
            # As pieces, these batches would all be in memory at once.
            whole = Events.concatenate(run)
            run.clear()
            order = whole.rows["turn_ms"].argsort()
            for start in range(0, len(order), _PIECE_ROWS):
                self._keep(Events.concatenate([whole.take(order[start : start + _PIECE_ROWS])]))
        for batch in run:
            self._keep(batch)

    def _keep(self, events: Events, first_ms: int | None = None) -> None:
        first_ms = int(events.rows["turn_ms"].min()) if first_ms is None else first_ms
        self._pieces.append(_Piece(first_ms, self._shelf.put(events)))
