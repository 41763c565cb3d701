"""Ctrl-C and SIGTERM, held back until the work has stopped in good order.

An exception from a signal handler can land anywhere, even between taking a lock and the `try` that frees it.
So while a solve runs, a signal only sets a flag, which its clock reads. What the signal would have done,
which is to raise or to end the process, is done when the solve has returned.
"""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from types import FrameType
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

POLL_SECONDS = 0.02  # between looks at the flag, for code that waits
_PATIENCE = 2.0  # seconds; a second signal after that is raised at once, to get out of a user's endless loop


class _Fatal(KeyboardInterrupt):
    """A signal with no handler. It unwinds our own code, and then ends the process."""

    def end_process(self) -> None:
        signal.raise_signal(self.args[0])
        raise SystemExit(128 + self.args[0])  # the first process of a container is immune to its own signal


class Interruption:
    """The flag of one thread's call. `cause` is the exception that is owed to its caller."""

    def __init__(self) -> None:
        self.cause: BaseException | None = None
        self.is_deferred = True
        self._since = 0.0

    def set(self, cause: BaseException) -> None:
        if self.cause is None or isinstance(cause, _Fatal):
            self.cause, self._since = cause, time.monotonic()

    def raise_if_set(self) -> None:
        """For a place where it is safe."""
        if self.cause is not None:
            raise self.cause

    def receive(self, handler: Any, number: int, frame: FrameType | None) -> None:
        """The program's own handler runs at once. If that raises nothing, the work goes on."""
        try:
            if handler is signal.SIG_DFL:
                raise _Fatal(number)
            handler(number, frame)
        except BaseException as cause:
            is_insistent = self.cause is not None and time.monotonic() > self._since + _PATIENCE
            self.set(cause)
            if is_insistent or not self.is_deferred:
                raise


_thread = threading.local()


def interruption() -> Interruption:
    """That of this thread's call. Outside one it is never set."""
    return getattr(_thread, "interruption", None) or Interruption()


def deferring_signals() -> AbstractContextManager[Interruption]:
    """A signal only sets the flag, and takes effect when the outermost such block ends."""
    return _handling(is_deferred=True)


def raising_signals() -> AbstractContextManager[Interruption]:
    """For long work that takes no lock and reads no clock: a signal is raised at once."""
    return _handling(is_deferred=False)


def cleaning_up_on_signals() -> AbstractContextManager[Interruption]:
    """SIGTERM ends the process only when the block has unwound. A signal that is deferred stays so."""
    return _handling(is_deferred=hasattr(_thread, "interruption") and interruption().is_deferred)


def interruptible(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Decorates a call that stops early by its clock. What it returns goes on the exception, as `result`."""

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Returned:
        result, flag = None, Interruption()
        try:
            with deferring_signals() as flag:
                return (result := function(*arguments, **keywords))
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) or error is flag.cause:
                error.result = result  # type: ignore[attr-defined]
                if result is not None:
                    error.add_note("The best answer so far is this exception's attribute `result`.")
            raise

    return call


@contextmanager
def _handling(*, is_deferred: bool) -> Iterator[Interruption]:
    is_outermost, flag = not hasattr(_thread, "interruption"), interruption()
    was_deferred = flag.is_deferred
    replaced = _take_signals(flag) if is_outermost else {}
    try:
        _thread.interruption, flag.is_deferred = flag, is_deferred
        if not is_deferred:
            flag.raise_if_set()
        yield flag
    finally:
        flag.is_deferred = was_deferred
        if is_outermost:
            del _thread.interruption
            for number, (ours, theirs) in reversed(replaced.items()):
                if signal.getsignal(number) is ours:
                    signal.signal(number, theirs)
            if isinstance(flag.cause, _Fatal):
                flag.cause.end_process()
        if is_outermost or not was_deferred:
            flag.raise_if_set()


def _take_signals(flag: Interruption) -> dict[int, tuple[Any, Any]]:
    """Returns our handler and the program's, by signal. Python serves signals in the main thread alone."""
    replaced: dict[int, tuple[Any, Any]] = {}
    is_main = threading.current_thread() is threading.main_thread()
    for number in (signal.SIGINT, signal.SIGTERM) if is_main else ():
        if (theirs := signal.getsignal(number)) not in (None, signal.SIG_IGN):
            replaced[number] = partial(flag.receive, theirs), theirs
            signal.signal(number, replaced[number][0])
    return replaced
