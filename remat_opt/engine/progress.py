"""Telling the user's callback how a solve is going."""

import threading
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

in_callback: ContextVar[bool] = ContextVar("in_progress_callback", default=False)


class Progress(NamedTuple):
    """The best cost and bound so far, either of which may be None, and the time since the call."""

    cost: float | None
    lower_bound: float | None
    seconds: float


class Reporter:
    """Delivers reports in order and one at a time, and holds no lock while the callback runs."""

    def __init__(self, callback: Callable[[Progress], object] | None) -> None:
        self._callback = callback
        self._waiting: deque[Progress] = deque()
        self._delivering = False
        self._changed = threading.Condition()

    def post(self, progress: Progress) -> None:
        if self._callback is not None:
            self._waiting.append(progress)

    def deliver(self) -> None:
        """Pass on what has been posted, unless another thread is doing so."""
        while self._callback is not None and (progress := self._claim()) is not None:
            token = in_callback.set(True)
            try:
                self._callback(progress)
            except BaseException:
                self._callback = None  # its error ends the solve
                raise
            finally:
                in_callback.reset(token)
                with self._changed:
                    self._delivering = False
                    self._changed.notify_all()

    def finish(self) -> None:
        """Return once the last report has been delivered."""
        self.deliver()
        with self._changed:
            self._changed.wait_for(lambda: not (self._delivering or (self._waiting and self._callback)))

    def _claim(self) -> Progress | None:
        with self._changed:
            if self._delivering or not self._waiting:
                return None
            self._delivering = True
            return self._waiting.popleft()
