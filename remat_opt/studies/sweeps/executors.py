"""Cells in worker processes. An executor yields (position, outcome) as they finish, until a signal."""

import os
import signal
import tempfile
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import contextmanager, nullcontext
from typing import Any

import loky

from remat_opt._support.extras import require_extra
from remat_opt._support.signals import POLL_SECONDS, interruption
from remat_opt.errors import OptionError
from remat_opt.studies.sweeps.cell import Cell, Outcome, failure, run_cell

Finished = Generator[tuple[int, Outcome], None, None]

_DIED: Outcome = {"error": "The worker process died twice on this cell, perhaps for lack of memory."}


def run_locally(cells: Sequence[Cell], workers: int) -> Finished:
    """Each worker is a pool of its own, so that its death touches no other cell.

    loky spawns them without importing the user's script, which therefore needs no `__main__` guard.
    """
    waiting = deque((position, False) for position in range(len(cells)))
    scratch = tempfile.TemporaryDirectory(prefix="remat-opt-", ignore_cleanup_errors=True)
    idle = [_new_worker(scratch.name) for _ in range(min(workers, len(cells)))]
    running: dict[Future[Outcome], tuple[Any, int, bool]] = {}
    try:
        while (waiting or running) and interruption().cause is None:
            while waiting and idle:
                worker, (position, is_retry) = idle.pop(), waiting.popleft()
                running[_submit(worker, cells[position])] = (worker, position, is_retry)
            for future in wait(running, POLL_SECONDS, FIRST_COMPLETED).done:
                worker, position, is_retry = running.pop(future)
                error = future.exception()
                idle.append(_new_worker(scratch.name) if isinstance(error, BrokenExecutor) else worker)
                if error is None:
                    yield position, future.result()
                elif not isinstance(error, BrokenExecutor):
                    yield position, failure(error)
                elif is_retry:
                    yield position, _DIED
                else:
                    waiting.appendleft((position, True))
    finally:
        for worker in [*idle, *(worker for worker, _, _ in running.values())]:
            worker.shutdown(kill_workers=bool(running))
        scratch.cleanup()


def _new_worker(scratch: str) -> Any:
    """Its temporary files go to `scratch`, since a worker that is killed cannot remove them."""
    # loky takes the memory that a large model leaves behind for a leak, and would restart with a warning.
    environment = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15", "TMPDIR": scratch}
    return loky.ProcessPoolExecutor(1, initializer=_end_with, initargs=(os.getpid(),), env=environment)


def _submit(worker: Any, cell: Cell) -> "Future[Outcome]":
    try:
        return worker.submit(run_cell, cell)
    except BrokenExecutor as error:  # it died while idle
        failed: Future[Outcome] = Future()
        failed.set_exception(error)
        return failed


def _end_with(parent: int) -> None:
    """The sweep answers Ctrl-C for all its workers. If it is killed, it must leave none behind."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def _environment(name: str, value: str) -> Iterator[None]:
    """Ray takes some settings from the environment alone, and its processes inherit them as they start."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before


@contextmanager
def _keeping_loopback(ray: Any) -> Iterator[None]:
    """Ray swaps 127.0.0.1 for the machine's network address, unless clusters are off, as they are on macOS.

    It read the variable when it was imported, so this process needs the constant changed too.
    """
    constants = ray._private.ray_constants
    before = getattr(constants, "ENABLE_RAY_CLUSTER", None)
    constants.ENABLE_RAY_CLUSTER = False
    try:
        with _environment("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0"):
            yield
    finally:
        constants.ENABLE_RAY_CLUSTER = before


def _is_loopback(address: str) -> bool:
    return address.rpartition(":")[0] in ("127.0.0.1", "localhost", "[::1]")


def _join(ray: Any, workers: int, address: str | None) -> None:
    """Join the cluster at `address`, or else start an instance that no other machine can reach."""
    is_new = not address or address == "local"
    local = {"num_cpus": workers, "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    try:
        with (
            _environment("RAY_USAGE_STATS_ENABLED", os.environ.get("RAY_USAGE_STATS_ENABLED", "0")),
            _keeping_loopback(ray) if is_new or _is_loopback(address or "") else nullcontext(),
        ):
            context = ray.init(
                address or "local", logging_level="error", log_to_driver=False, **(local if is_new else {})
            )
    except (OSError, ValueError) as error:
        raise OptionError(f"Cannot reach Ray at {address or 'this machine'} ({error}). Check it.") from error
    # The switch is not in Ray's public API, so a later release may ignore it.
    if is_new and not _is_loopback(listening := context.address_info["gcs_address"]):
        ray.shutdown()
        raise OptionError(
            f"Ray {ray.__version__} opened {listening} to the network, so it was stopped. "
            "Use the local executor, or start Ray yourself and give its address."
        )


def run_on_ray(cells: Sequence[Cell], workers: int, address: str | None) -> Finished:
    """On the Ray that this process has joined, else the cluster at `address`, else a new local one."""
    ray = require_extra("ray", "ray")
    is_ours = not ray.is_initialized()
    if is_ours:
        _join(ray, workers, address)
    running: dict[Any, int] = {}
    try:
        task = ray.remote(max_retries=1)(run_cell)
        running = {task.remote(cell): position for position, cell in enumerate(cells)}
        while running:
            while not (ready := ray.wait(list(running), timeout=POLL_SECONDS)[0]):
                if interruption().cause is not None:
                    return
            (reference,) = ready
            try:
                outcome = ray.get(reference)
            except ray.exceptions.WorkerCrashedError:
                outcome = _DIED
            except ray.exceptions.RayError as error:
                outcome = failure(error)
            yield running.pop(reference), outcome
    finally:
        for reference in running:
            ray.cancel(reference)
        if is_ours:
            ray.shutdown()
