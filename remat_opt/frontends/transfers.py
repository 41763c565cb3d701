"""Transfers that run on a background thread, one after another in each queue."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache

from remat_opt.errors import FileError

Work = Callable[[], str | None]  # it returns what went wrong, since a traceback would keep its buffer alive

WRITES, READS = "writes", "reads"
_THREADS = "remat-opt-page"


@cache
def _executor(queue: str, process: int) -> ThreadPoolExecutor:
    """By process, since a forked one inherits no threads."""
    return ThreadPoolExecutor(1, f"{_THREADS}-{queue}")


def submit(queue: str | None, work: Work) -> Future[str | None]:
    """With no queue, the work is done at once."""
    if queue is not None:
        with suppress(RuntimeError):  # the interpreter is exiting
            return _executor(queue, os.getpid()).submit(work)
    done: Future[str | None] = Future()
    done.set_result(work())
    return done


class Transfer:
    """Keeps `work`, and so its buffer, until someone waits for it. The waiter frees it, at a known time."""

    def __init__(self, queue: str | None, work: Work) -> None:
        self._future: Future[str | None] | None = None
        self._process = os.getpid()
        kept = self._kept = [work]
        self._future = submit(queue, lambda: kept[0]())

    @property
    def has_ended(self) -> bool:
        return self._future is not None and self._future.done()

    def wait(self) -> None:
        """Raises each time, if the transfer failed."""
        assert self._future is not None
        if self._process != os.getpid() and not self._future.done():
            raise FileError(
                "A page was on its way when this process forked. Run the whole step in one process."
            )
        failure = self._future.result()
        self._kept.clear()
        if failure is not None:
            raise FileError(failure)

    def __del__(self) -> None:
        """An abandoned step gives its memory back before the next begins."""
        if self._future is None or not self._kept or self._process != os.getpid():
            return
        if not self._future.cancel():
            if threading.current_thread().name.startswith(_THREADS):  # the collector may run on any thread
                return
            self._future.exception()
        self._kept.clear()
