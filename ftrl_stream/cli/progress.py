"""A replay as its user meets it: the progress bar, and Ctrl-C."""

import logging
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING

from ftrl_stream.replay.meter import Meter

if TYPE_CHECKING:
    from rich.table import Table


@contextmanager
def watched() -> Iterator[Meter]:
    """The first signal ends the replay in good order. A second, or one before there is a model, aborts it."""
    meter = Meter()

    def interrupt(*_: object) -> None:
        if meter.stop.is_set() or not meter.has_learned:
            raise KeyboardInterrupt
        meter.stop.set()

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, interrupt))
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.live import Live

            draw, console = partial(_bar, meter), Console(stderr=True)
            stack.enter_context(Live(get_renderable=draw, console=console, transient=True))
            # Standard error is now a stand-in that writes above the bar, and not through it.
            for handler in logging.root.handlers:
                if isinstance(handler, logging.StreamHandler) and (usual := handler.setStream(sys.stderr)):
                    stack.callback(handler.setStream, usual)
        yield meter


def _bar(meter: Meter) -> "Table":
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    stage, now_s = meter.stage, time.monotonic()
    share, left_s = stage.share, stage.left_s(now_s)
    cells = [f"{stage.events:,} events", f"{stage.events_per_s(now_s):,.0f}/s"] if stage.events else []
    if left_s is not None:
        cells.append(f"{timedelta(seconds=round(left_s))} left")
    line = Table.grid(padding=(0, 2))
    bar = ProgressBar(total=None if share is None else 1, completed=share or 0, width=20)
    line.add_row("stopping" if meter.stop.is_set() else stage.name, bar, *cells)
    return line
