"""Runs the stages of the pipeline side by side. Kernels release the GIL, so threads are enough."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

WORKERS = min(os.cpu_count() or 1, 8)


def map_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int = WORKERS
) -> Iterator[Result]:
    """Like `map`, in order, with a few items under way at a time. One worker also runs them in order."""
    with ThreadPoolExecutor(workers) as pool:
        running: deque[Future[Result]] = deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > 2 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


class Aside(Generic[Result]):
    """Does one job at a time in a thread of its own, while its caller prepares the next."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._running: Future[Result] | None = None

    @property
    def is_busy(self) -> bool:
        return self._running is not None

    def is_done(self, wait_s: float = 0) -> bool:
        """Whether `finish` would return at once. Blocks for up to `wait_s`."""
        return self._running is None or bool(futures.wait([self._running], wait_s).done)

    def start(self, job: Callable[[], Result]) -> Result | None:
        """Blocks for the job before, and returns its result."""
        before = self.finish()
        self._running = self._thread.submit(job)
        return before

    def finish(self) -> Result | None:
        """Blocks for the running job, if there is one. Returns its result, or raises what it raised."""
        running, self._running = self._running, None
        return running.result() if running else None

    def close(self, wait: bool = True) -> None:
        self._thread.shutdown(wait)
