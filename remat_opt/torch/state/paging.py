"""One budget's use of a pool: whether it has one, which tensors are in it, and how much room it gets."""

import math
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from statistics import median_low
from typing import Any, NamedTuple

import torch

from remat_opt._support.heap import trim
from remat_opt.errors import OptionError
from remat_opt.torch.devices import block_bytes
from remat_opt.torch.optimizers import state_of
from remat_opt.torch.private.modes import without_function_modes
from remat_opt.torch.private.tensors import strongly
from remat_opt.torch.runtime.paging import measured_storage
from remat_opt.torch.settings import Settings
from remat_opt.torch.state.gradients import GradientHook
from remat_opt.torch.state.pages import is_pageable
from remat_opt.torch.state.pool import Pool
from remat_opt.torch.state.uses import watch_uses
from remat_opt.torch.tensors import page_of, storage_bytes

PAGED_STATE = "paged weights, gradients and state"  # in a report

_DEVICES = ("cpu", "cuda")
_NEIGHBOURS = 4  # weights of the usual size that a step holds beside its largest
_COPIES_IN_TRAINING = 4  # of a weight: itself, its gradient, and Adam's two
_TRANSFERS = 2  # of a paged byte in a step: one for each pass, or in and out for the optimizer


def window_for(parameters: Iterable[torch.Tensor]) -> int:
    """The least room in which a step can use these paged weights, one call after another."""
    sizes = [*map(storage_bytes, parameters)]
    return max(sizes) + min(max(sizes), _NEIGHBOURS * median_low(sizes)) if sizes else 0


class Traffic(NamedTuple):
    """In bytes: all the paged state, and what moved from one step of the optimizer to its next."""

    size: int
    read: int
    written: int


class StatePaging:
    """A step counts only the `window`. The pool also gets whatever room the step leaves."""

    def __init__(self, settings: Settings, *, applies: bool) -> None:
        """It `applies` to a budget in bytes whose steps the tape runs."""
        self._settings, self._applies = settings, applies
        self.is_allowed = applies and settings.page_state is not False and sys.platform == "linux"
        if settings.page_state and sys.platform != "linux":
            raise OptionError("page_state=True needs Linux. Leave it out.")
        self.pool: Pool | None = None
        self.window = 0
        self.traffic: Traffic | None = None
        self._counted: dict[int, tuple[Pool, int, int]] = {}  # by an optimizer's id, at its latest step
        self.on_paged: Callable[[torch.UntypedStorage], None] = lambda storage: None
        self._most = math.inf  # beyond the window, by the plan of the latest step
        self._is_provisional = False  # no step has yet shown that it is needed
        self._placed: dict[int, tuple[weakref.ref[torch.UntypedStorage], torch.Size, int]] = {}

    def may_begin(self, device: torch.device) -> bool:
        return self.is_allowed and self.pool is None and device.type in _DEVICES

    def begin(self, device: torch.device, limit: float = math.inf) -> Pool:
        self.pool = Pool(device, self._settings.page_directory, limit)
        return self.pool

    def place(self, weight: torch.Tensor, is_trained: bool, budget: Callable[[int], int | None]) -> None:
        """Before the first step, a weight has been made on the device or moved there.

        Once training could overflow the budget there is a pool, so that the rest of the model and a loaded
        optimizer have somewhere to go. `budget` gives the bytes from those that are allocated already.
        """
        with without_function_modes():
            device, pool = weight.device, self.pool
            if not (self.is_allowed and device.type in _DEVICES and is_pageable(weight, device)):
                return
            storage = weight.untyped_storage()
            if page_of(weight) is not None and page_of(weight).pool is not pool:
                return  # the first step decides whether to take it over
            copies = _COPIES_IN_TRAINING if is_trained else 1
            self._placed[id(storage)] = weakref.ref(storage), weight.shape, copies
            if pool is None or pool.device != device:
                held = [(y, n) for x, _, n in self._placed.values() if (y := x()) and y.device == device]
                limit = budget(sum(x.nbytes() for x, _ in held)) or math.inf
                if not max(x.nbytes() for x, _ in held) < limit < sum(n * x.nbytes() for x, n in held):
                    return
                pool, self._is_provisional = self.begin(device, limit), True
            for reference, shape, _ in self._placed.values():
                if (each := strongly(reference())) is not None and each.device == device:
                    self._add(each)
                    pool.shapes.add(shape)
                    self.window = max(self.window, block_bytes(each.nbytes(), device))
            self._placed.clear()
            pool.set_limit(pool.limit)
        watch_uses()
        pool.check()

    def before_start(self) -> Pool | None:
        """A pool that has had nothing to do is given up. The step begins another if it needs one."""
        self._placed.clear()
        if self._is_provisional and self.pool is not None and not self.pool.has_paged:
            self.pool.release(self.pool.pages)
            self.pool, self.window = None, 0
        self._is_provisional = False
        return self.pool

    def meet(self, members: Mapping[int, torch.Tensor], device: torch.device, *, is_parallel: bool) -> None:
        """These come under the budget. Those that another has paged are taken over, or brought back."""
        parameters = members.values()
        paged = [x for x in parameters if self._applies and x.device == device and page_of(x) is not None]
        if is_parallel and (self._settings.page_state or paged):
            raise OptionError(
                "Weights cannot be paged under DDP or FSDP, which move them too. Pass page_state=False with "
                "a budget that holds them, or train in one process."
            )
        state = state_of(members, lambda _: 0)[0] if paged or self.pool is not None else ()
        if self.pool is not None and self.pool.device != device:
            self.pool, self.window = None, 0
        for weight in paged:
            page_of(weight).pool.is_superseded = page_of(weight).pool is not self.pool
        if paged and self.may_begin(device):
            self.begin(device)
        if (pool := self.pool) is None:
            _release(paged, state)
            return
        weights, pool.is_superseded = [x for x in parameters if is_pageable(x, device)], False
        self.window = max(self.window, window_for(weights))
        for weight in weights:
            self._add(weight.untyped_storage())
            pool.shapes.add(weight.shape)
            if weight.requires_grad and weight.is_leaf:
                (GradientHook.of(weight) or GradientHook(weight)).note(weight)
        for tensor in state:
            if is_pageable(tensor, device):
                self._add(tensor.untyped_storage())

    def _add(self, storage: torch.UntypedStorage) -> None:
        assert self.pool is not None
        self.pool.add(storage)
        self.on_paged(storage)

    def begin_step(self, spare: float, *, is_trained: bool) -> None:
        """`spare` is what it is expected to leave free."""
        if self.pool is not None:
            self.after_update()  # which an error would have skipped
            self.pool.begin_step()
            if self.pool.has_paged and self.pool.device.type == "cpu":
                trim()  # holes in the heap would take the room that the pages are given
            watch_uses()
            self.allow(spare)
            if is_trained:
                self.pool.check()

    def before_update(self, optimizer: Any, room: float) -> None:
        """The pool gets the steps' `room`. It fails now, if it must, while the weights are whole."""
        if (pool := self.pool) is not None:
            self.begin_step(room, is_trained=True)
            earlier, read, written = self._counted.get(id(optimizer), (None, 0, 0))
            if earlier is pool:
                self.traffic = Traffic(pool.total, pool.bytes_read - read, pool.bytes_written - written)
            self._counted[id(optimizer)] = pool, pool.bytes_read, pool.bytes_written
            weights = {id(x): x for group in optimizer.param_groups for x in group["params"] if page_of(x)}
            coming = state_of(weights, storage_bytes)[1]
            pool.homes.require_room(int(min(coming, max(0, coming + pool.total - pool.limit))))
            pool.is_updating = True

    def after_update(self) -> None:
        if self.pool is not None:
            self.pool.is_updating = False

    def allow(self, spare: float) -> None:
        self._most = spare
        self.give_way(spare)

    def give_way(self, free: float) -> None:
        """Only so many bytes are free now, with the pool at its window."""
        if self.pool is not None:
            self.pool.set_limit(self.window + max(0, min(self._most, free)))

    def seconds_lost(self, members: Mapping[int, torch.Tensor], spare: int, device: torch.device) -> float:
        """By a step, on the state that does not fit in the window and so much more."""
        with without_function_modes():
            weights = {key: x for key, x in members.items() if is_pageable(x, device)}
            held, away = state_of(weights, storage_bytes)
            away += sum(storage_bytes(x) for x in held if is_pageable(x, device))
            away += sum(storage_bytes(x) * (1 + x.requires_grad) for x in weights.values())
            away -= window_for(weights.values()) + spare
        if away <= 0:
            return 0.0
        storage = measured_storage(self._settings.page_directory, None if device.type == "cpu" else 2, device)
        return _TRANSFERS * away / storage.read_bandwidth


def _release(weights: Collection[torch.Tensor], state: Iterable[torch.Tensor]) -> None:
    for tensor in (*weights, *(x.grad for x in weights if x.is_leaf and x.grad is not None), *state):
        if (page := page_of(tensor)) is not None:
            page.pool.release([page])
        if (hook := GradientHook.of(tensor)) is not None:
            hook.remove()
