"""Transfers that run on a background thread, one after another in each queue."""

import os
import sys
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


class Transfer:
    """Keeps `work`, and so its buffer, until someone waits for it. The waiter frees it, at a known time."""

    _future: Future[str | None] | None = None
    _failure: str | None = None

    def __init__(self, queue: str | None, work: Work) -> None:
        """With no queue, the work is done at once."""
        if queue is not None:
            self._process = os.getpid()
            kept = self._kept = [work]
            with suppress(RuntimeError):  # the interpreter is exiting
                self._future = _executor(queue, self._process).submit(lambda: kept[0]())
                return
            kept.clear()
        self._failure = work()

    @property
    def has_ended(self) -> bool:
        return self._future is None or self._future.done()

    def wait(self) -> None:
        """Raises each time, if the transfer failed."""
        if self._future is not None:
            if self._process != os.getpid() and not self._future.done():
                raise FileError(
                    "A page was on its way when this process forked. Run the whole step in one process."
                )
            self._failure, self._future = self._future.result(), None
            self._kept.clear()
        if self._failure is not None:
            raise FileError(self._failure)

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """An abandoned step gives its memory back before the next begins."""
        if self._future is None or is_exiting() or self._process != os.getpid():
            return
        if not self._future.cancel():
            if threading.current_thread().name.startswith(_THREADS):  # the collector may run on any thread
                return
            self._future.exception()
        self._kept.clear()
