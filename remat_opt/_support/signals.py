"""SIGTERM, which schedulers and containers send, treated as Ctrl-C."""

import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_PAUSES = (1, 2, 4, 0)  # seconds after each SIGINT; at a fifth, SCIP would end the process


class _Handler:
    def __init__(self) -> None:
        self.was_called = False
        self.is_passed_on = False

    def __call__(self, *_: object) -> None:
        self.was_called = True
        if not self.is_passed_on:
            raise KeyboardInterrupt


@contextmanager
def terminating_like_ctrl_c() -> Iterator[None]:
    """Within the block SIGTERM raises `KeyboardInterrupt`, unless the program has a handler of its own."""
    if not _is_main_thread() or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, handler := _Handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # A pool that terminates its workers waits for them to end.
        if handler.was_called and _is_worker():
            signal.raise_signal(signal.SIGTERM)


@contextmanager
def passing_sigterm_on(notify: Callable[[], object]) -> Iterator[None]:
    """Around a solver's library, where no Python handler runs: send it the SIGINT that it listens for.

    A solver that is starting or ending may miss it, so it is sent again, and `notify` is called too.
    """
    handler = signal.getsignal(signal.SIGTERM)
    can_pass = hasattr(signal, "pthread_kill") and signal.getsignal(signal.SIGINT) is not None
    if not (can_pass and _is_main_thread() and isinstance(handler, _Handler)):
        yield
        return
    main, (reader, writer) = threading.get_ident(), socket.socketpair()
    writer.setblocking(False)
    passed, ended = threading.Event(), threading.Event()

    def watch() -> None:
        with reader:
            while number := reader.recv(1):
                if number[0] == signal.SIGTERM:
                    notify()
                    passed.set()
                    for pause in _PAUSES:
                        signal.pthread_kill(main, signal.SIGINT)
                        if ended.wait(pause):
                            break

    with _taking_sigint(passed, ended):
        (watcher := threading.Thread(target=watch, name="remat-opt-signals", daemon=True)).start()
        previous, handler.is_passed_on = signal.set_wakeup_fd(writer.fileno()), True
        try:
            if previous != -1:  # an event loop is listening, and must not miss its own signals
                signal.set_wakeup_fd(previous)
                handler.is_passed_on = False
            yield
        finally:
            ended.set()
            signal.set_wakeup_fd(previous)
            writer.close()
            handler.is_passed_on = False
            watcher.join()


@contextmanager
def _taking_sigint(passed: threading.Event, ended: threading.Event) -> Iterator[None]:
    """A SIGINT that was `passed` on is ours, even if the program ignores it, as a background job does."""
    own = signal.getsignal(signal.SIGINT)

    def take(number: int, frame: FrameType | None) -> None:
        if passed.is_set():
            if not ended.is_set():
                raise KeyboardInterrupt
        elif callable(own):
            own(number, frame)
        elif own is signal.SIG_DFL:
            signal.signal(signal.SIGINT, own)
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, take)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, own)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _is_worker() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None
