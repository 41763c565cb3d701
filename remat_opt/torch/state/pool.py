"""The pages of one device, of which those that fit are resident.

The one that is needed last leaves first, which is the fewest reads (Belady, 1966).
"""

import math
import os
import threading
import time
import weakref
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

import torch

from remat_opt._support.files import PathLike
from remat_opt._support.heap import return_freed_memory
from remat_opt._support.units import format_bytes
from remat_opt.errors import FileError, TraceError
from remat_opt.torch.messages import logger, warn
from remat_opt.torch.private.modes import unrecorded
from remat_opt.torch.state.forecast import Forecast
from remat_opt.torch.state.homes import Homes, mapped_bytes
from remat_opt.torch.state.pages import CopiedPage, MappedPage, Page
from remat_opt.torch.tensors import PAGE, pools

# Transfers that run beside compute get this much room, each way: a share of the limit, or of all the pages.
_MOVING_OF_LIMIT, _MOVING_OF_ALL = 1 / 8, 1 / 32
_MOST_AHEAD = 64  # uses
_SWEEP_SECONDS, _UNSEEN_SHARE = 0.004, 1 / 8


class Pool:
    """A move that fails leaves its page where it was. The error waits for `check`, at a safe moment."""

    def __init__(self, device: torch.device, directory: PathLike | None, limit: float) -> None:
        self.device, self.homes, self.limit = device, Homes(device, directory), limit
        self.kind: type[Page] = MappedPage if device.type == "cpu" else CopiedPage
        self.shapes: set[torch.Size] = set()  # of the paged weights
        self.used = self.total = self.bytes_read = self.bytes_written = 0
        self.has_paged = False
        self.is_superseded = False  # another budget has taken its weights
        self.is_updating = False  # an optimizer of its weights is taking a step
        self.pages: dict[Page, None] = {}
        self._by_key: dict[Hashable, Page] = {}
        self._due: dict[Page, int] = {}  # the resident ones, with the time of their next use
        self._early: dict[Page, None] = {}  # those of them that are only being read ahead
        self._leaving: dict[Page, None] = {}  # being written, and still resident
        self._lost: list[Page] = []
        self._forecast, self._lock, self._process = Forecast(), threading.RLock(), os.getpid()
        self._failure: str | None = None  # an exception would keep its frames' tensors alive
        self._worker: int | None = None  # the thread that is moving pages
        self._has_warned = False

    @contextmanager
    def _at_work(self) -> Iterator[None]:
        with self._lock, unrecorded(), torch.inference_mode(False), torch.no_grad():
            outer, self._worker = self._worker, threading.get_ident()
            try:
                while self._lost:
                    self._remove(self._lost.pop())
                yield
            finally:
                self._worker = outer

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._process

    def add(self, storage: torch.UntypedStorage, key: Hashable = None) -> Page:
        """It may be a page already, of this pool or of another budget's."""
        page: Page | None = vars(storage).get(PAGE)
        with self._at_work():
            if page is None or page.pool is not self:
                is_here = page is None or page.pool.hand_over(page)
                page = page or self.kind(storage, self.homes, self._note_loss)
                page.pool, page.on_loss, self.pages[page] = self, self._note_loss, None
                self.total += page.size
                if is_here:
                    self._due[page], self.used = self._forecast.now, self.used + page.size
                pools[self] = None
                if page.home is not None and not self.has_paged:
                    self._begin_paging()
            if key is not None or page.key is not None:
                page.key = page.key if key is None else key
                self._by_key[page.key] = page
        return page

    def _note_loss(self, page: Page) -> None:
        """The garbage collector may call this in the middle of anything, so the tables wait."""
        self._lost.append(page)
        if len(self._lost) >= len(self.pages):
            pools.pop(self, None)

    def hand_over(self, page: Page) -> bool:
        """Returns whether it is resident."""
        with self._at_work():
            self._end_reading_ahead()
            is_here = page in self._due or page in self._leaving
            self._remove(page)
        return is_here

    def _remove(self, page: Page) -> None:
        if page in self.pages:
            self.used -= page.size * (page in self._due or page in self._leaving)
            self.total -= page.size
            for table in (self.pages, self._due, self._early, self._leaving):
                table.pop(page, None)
            if self._by_key.get(page.key) is page:
                del self._by_key[page.key]
            if not self.pages:
                pools.pop(self, None)

    def release(self, pages: Iterable[Page]) -> None:
        with self._at_work():
            self._end_reading_ahead()
            for page in list(pages):
                page.release()
        self.set_limit(self.limit)

    def set_limit(self, limit: float) -> None:
        with self._at_work():
            self.limit = limit
            self._make_room(0)

    def begin_step(self) -> None:
        """Or an optimizer's, which may write to homes unseen. What has lived so long is no temporary."""
        with self._at_work():
            self._end_reading_ahead()
            for page in self.pages:
                page.stays_home = max(0, page.stays_home - 1)
                if page.key is None:
                    page.key = object()
                    self._by_key[page.key] = page

    def check(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise FileError(failure)

    def use(self, pages: Collection[Page], written: Collection[Page] = (), result: int = 0) -> None:
        """Before a call that takes these, and makes a `result` of so many bytes."""
        if self._worker == threading.get_ident():  # a page's own seal
            return
        if self.is_inherited:
            return self._refuse_fork(pages)
        with self._at_work():
            absent = [x for x in pages if x not in self._due and x not in self._leaving]
            for page in pages:
                if page in self._leaving:
                    del self._leaving[page]
                    self._due[page] = 0
            self._make_room(result + sum(x.size for x in absent), pages)
            for page in pages:
                due = self._forecast.now if page.key is None else self._forecast.note(page.key)
                self._early.pop(page, None)
                if page in self._due or self._fetch(page, result):
                    self._due[page] = due
                    page.arrive(is_written=page in written)
            self._read_ahead(pages, result)

    def lend(self, page: Page, *, for_ever: bool) -> None:
        """Someone takes its address, so that has to be the home's."""
        if self.is_inherited:
            return self._refuse_fork([page])
        with self._at_work():
            if page in self._due:
                self._send(page)
            if page in self._leaving:
                self._leave(page)
            page.stays_home = math.inf if for_ever else max(page.stays_home, 1)

    def _refuse_fork(self, pages: Collection[Page]) -> None:
        if any(x.home is not None for x in pages):
            raise TraceError(
                "A forked process has used a paged tensor, which it would share with its parent. Give it a "
                'copy, or start it with the "spawn" method.'
            )

    def _fetch(self, page: Page, result: int) -> bool:
        """False if it is better used where it lies."""
        if self.used + page.size + result > self.limit and self.kind.is_copied:
            return False
        if self.used + page.size > self.limit and not (self._has_warned or self._failure):
            self._has_warned, excess = True, format_bytes(int(self.used + page.size - self.limit))
            warn(f"One call takes more paged tensors than there is room for, by {excess}. Raise the budget.")
        try:
            page.fetch()
        except torch.OutOfMemoryError:
            return False
        self.used, self.bytes_read = self.used + page.size, self.bytes_read + page.bytes
        return True

    def _moving_room(self) -> float:
        return (
            0 if self.total <= self.limit else min(_MOVING_OF_LIMIT * self.limit, _MOVING_OF_ALL * self.total)
        )

    def _read_ahead(self, in_use: Collection[Page], result: int) -> None:
        room = self._moving_room() - sum(x.size for x in self._early)
        for due, key in islice(self._forecast.coming(), _MOST_AHEAD):
            page = self._by_key.get(key)
            if page is not None and page not in self._due and page not in self._leaving:
                if room <= 0 or (page.is_copied and not self._make_room(page.size + result, in_use, due)):
                    return
                if not page.is_copied:  # it goes to the system's cache of files
                    page.fetch()
                elif self._fetch(page, result):
                    self._due[page], self._early[page] = due, None
                room -= page.size

    def _end_reading_ahead(self) -> None:
        for page in list(self._early):
            self._send(page)

    def _make_room(self, need: int, in_use: Collection[Page] = (), later_than: int = 0) -> bool:
        """Writes begin early enough that their memory is free when it is wanted."""
        spare, kept = self._moving_room() * self.kind.is_copied, {*in_use}
        while self.used + need + spare - sum(x.size for x in self._leaving) > self.limit:
            page = self._needed_last(kept)
            if page is None or self._forecast.now < self._due[page] <= later_than:
                break
            kept.add(page)
            self._send(page)
        while self._leaving and self.used + need > self.limit:
            self._leave(next(iter(self._leaving)))
        return self.used + need <= self.limit

    def _needed_last(self, kept: Collection[Page]) -> Page | None:
        """For each transfer that evicting it costs. One that is overdue counts as needed that much later."""
        now = self._forecast.now
        worth = {x: abs(due - now) / (1 + x.is_changed) for x, due in self._due.items() if x not in kept}
        return max(worth, key=worth.__getitem__, default=None)

    def _send(self, page: Page) -> None:
        if not page.may_move() or (page.home is None and (self._failure or page.stays_home)):
            return
        if not self.has_paged:
            self._begin_paging()
        try:
            is_moving = page.write()
        except FileError as error:
            self._failure = str(error)
            return
        del self._due[page]
        self._early.pop(page, None)
        self._leaving[page] = None
        self.bytes_written += page.bytes * is_moving
        if not (is_moving and self.kind.is_copied):
            self._leave(page)

    def _leave(self, page: Page) -> None:
        page.leave()
        del self._leaving[page]
        self.used -= page.size

    def _begin_paging(self) -> None:
        self.has_paged, is_on_cpu = True, self.device.type == "cpu"
        place = f"files in {self.homes.folder}" if is_on_cpu else "the host's memory"
        logger.info("Weights, gradients and optimizer state do not all fit, and are paged to %s", place)
        if is_on_cpu:
            return_freed_memory(int(min(self.limit, self.total)))
            threading.Thread(target=_sweep, args=[weakref.ref(self)], name="remat-opt", daemon=True).start()

    def sweep(self, level: int) -> int:
        """Code that no mode sees, such as `torch.save`, maps pages in. `level` is other files' bytes."""
        found = mapped_bytes() - sum(x.bytes for x in list(self._due) if x.home is not None)
        if found <= level + _UNSEEN_SHARE * self.limit:
            return min(found, level)
        for page in list(self.pages):
            if page not in self._due and (home := page.home) is not None:
                home.leave_memory()
        return mapped_bytes() - sum(x.bytes for x in list(self._due) if x.home is not None)


def _sweep(reference: "weakref.ref[Pool]") -> None:
    level = 0
    while (pool := reference()) is not None:
        level, pool = pool.sweep(level), None
        time.sleep(_SWEEP_SECONDS)
