"""The deadline of one solve, which long-running Python code polls."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from remat_opt._support.signals import interruption

_OVERTIME = 0.5  # seconds; a late plan is better than none


class OutOfTime(Exception):
    """Unwinds model building at the deadline. It never reaches the user."""


class Clock:
    """Started once per solve, and shared by all its threads."""

    def __init__(self, limit: float = math.inf) -> None:
        self._start = time.monotonic()
        self._deadline = self._start + limit
        self.settled = False
        self._interruption = interruption()

    @property
    def interrupted(self) -> bool:
        """By Ctrl-C or SIGTERM, which stop every clock of the call."""
        return self._interruption.cause is not None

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
    def is_overdue(self) -> bool:
        """Whether even a plan that is nearly made must be given up."""
        return self.settled or self.interrupted or time.monotonic() >= self._deadline + _OVERTIME

    @property
    def ran_out(self) -> bool:
        """Whether the deadline has come, or nearly: a solver is given a little less than what remains."""
        return self.elapsed >= 0.9 * (self._deadline - self._start)

    def settle(self) -> None:
        """End the solve early: nothing more is wanted from it."""
        self.settled = True

    @contextmanager
    def catching_interrupts(self) -> Iterator[None]:
        """One that is raised all the same, as by a second Ctrl-C, still leaves a result."""
        try:
            yield
        except KeyboardInterrupt as cause:
            self._interruption.set(cause)


# The clock that this thread works for, and whether `check_time` answers to it.
_enforced: ContextVar[tuple[Clock | None, bool]] = ContextVar("enforced_clock", default=(None, False))


@contextmanager
def enforcing(clock: Clock | None, *, strictly: bool = True) -> Iterator[None]:
    """Make this thread answer to a clock, or to none. Unless `strictly`, only `is_overdue` does."""
    token = _enforced.set((clock, strictly))
    try:
        yield
    finally:
        _enforced.reset(token)


def check_time() -> None:
    """Raise `OutOfTime` if the solve that this thread works for is over."""
    clock, strictly = _enforced.get()
    if strictly and clock is not None and clock.expired:
        raise OutOfTime


def is_overdue() -> bool:
    clock, _ = _enforced.get()
    return clock is not None and clock.is_overdue


def check_overtime() -> None:
    """Like `check_time`, but later: for checking input, whose mistakes a short limit should not hide."""
    if is_overdue():
        check_time()
