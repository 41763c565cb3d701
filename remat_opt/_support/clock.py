"""The deadline of one solve, which long-running Python code polls."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class OutOfTime(Exception):
    """Unwinds model building at the deadline. It never reaches the user."""


class Clock:
    """Started once per solve, and shared by all its threads."""

    def __init__(self, limit: float = math.inf) -> None:
        self._start = time.monotonic()
        self._deadline = self._start + limit
        self.settled = False
        self.interrupted = False

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def remaining(self) -> float:
        return 0.0 if self.settled or self.interrupted else max(0.0, self._deadline - time.monotonic())

    @property
    def expired(self) -> bool:
        return self.settled or self.interrupted or time.monotonic() >= self._deadline

    @property
    def ran_out(self) -> bool:
        """Whether the deadline has come, or nearly: a solver is given a little less than what remains."""
        return self.elapsed >= 0.9 * (self._deadline - self._start)

    def settle(self) -> None:
        """End the solve early: nothing more is wanted from it."""
        self.settled = True

    def interrupt(self) -> None:
        """End the solve early, at the user's wish."""
        self.interrupted = True

    @contextmanager
    def catching_interrupts(self) -> Iterator[None]:
        """Let Ctrl-C end the block and the solve, but not the program."""
        try:
            yield
        except KeyboardInterrupt:
            self.interrupt()


_enforced: ContextVar[Clock | None] = ContextVar("enforced_clock", default=None)


@contextmanager
def enforcing(clock: Clock | None) -> Iterator[None]:
    """Make `check_time` in this thread answer to a clock, or to none."""
    token = _enforced.set(clock)
    try:
        yield
    finally:
        _enforced.reset(token)


def check_time() -> None:
    """Raise `OutOfTime` if the solve that this thread works for is over."""
    clock = _enforced.get()
    if clock is not None and clock.expired:
        raise OutOfTime
