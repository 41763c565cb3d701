"""Calling a solver on a thread of its own, so that the caller can notice Ctrl-C and stop it."""

import contextvars
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any

from remat_opt._support.clock import Clock, OutOfTime
from remat_opt._support.signals import POLL_SECONDS

_GRACE_SECONDS = 1.0  # for a solver to stop, and to hand back its best solution


class Call:
    """The work sets `cancel` once there is a solver to stop, and reads `is_wanted` before it loads values."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.cancel: Callable[[], object] = lambda: None
        self.is_wanted = True

    def run(self, work: Callable[[], Any]) -> Any:
        """Pyomo's handover cannot be stopped, so an interrupt may leave the thread to end by itself."""
        future: Future[Any] = Future()

        def serve() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        def keep_cancelling() -> None:
            while not wait([future], POLL_SECONDS).done:
                with suppress(Exception):  # the solver has not started yet, or has just ended
                    self.cancel()

        _start(partial(contextvars.copy_context().run, serve))
        try:
            while not (self._clock.interrupted or wait([future], POLL_SECONDS).done):
                pass
        finally:
            if not future.done():
                _start(keep_cancelling)
                self.is_wanted = bool(wait([future], _GRACE_SECONDS).done)
        # Ctrl-C reaches a solver's own process too, and so makes it fail.
        if not self.is_wanted or (self._clock.interrupted and future.exception() is not None):
            raise OutOfTime
        return future.result()

    def execute(self, command: Any) -> tuple[int, str]:
        """In place of Pyomo's way to run a solver's program, which keeps the process to itself."""
        if self._clock.interrupted:
            raise OutOfTime
        streams: dict[str, Any] = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        settings = {"env": command.env, "cwd": command.get("cwd"), "text": True, "errors": "replace"}
        with subprocess.Popen(command.cmd, **streams, **settings) as process:
            self.cancel = process.kill
            log, _ = process.communicate(command.get("script"))
        return process.returncode, log


def _start(work: Callable[[], object]) -> None:
    threading.Thread(target=work, name="remat-opt-solver", daemon=True).start()
