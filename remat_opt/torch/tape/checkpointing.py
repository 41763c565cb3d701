"""The model's own checkpointing gives way to the plan, which keeps whatever there is room for."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from remat_opt.torch.activity import activity
from remat_opt.torch.generators import Seeds
from remat_opt.torch.private.autograd import running_pass
from remat_opt.torch.private.checkpoints import has_own_hooks, intercept_checkpoints
from remat_opt.torch.private.modes import unrecorded
from remat_opt.torch.private.tensors import changes_of


class Checkpoints:
    """Those of one step. PyTorch runs each twice, which moves batch norm's statistics twice. So must we."""

    def __init__(self, buffers: Mapping[int, torch.Tensor], device: torch.device) -> None:
        self._buffers, self._device = buffers, device
        self.owed: list[tuple[Callable[[], Any], AbstractContextManager[Any], Any]] = []

    @contextmanager
    def region(self, again: Callable[[], Any], keeps_seeds: bool) -> Iterator[None]:
        with unrecorded():
            before = [(x, changes_of(x)) for x in self._buffers.values()]
            seeds = Seeds(self._device) if keeps_seeds and before else None
        yield
        with unrecorded():
            has_written = any(changes_of(x) != changes for x, changes in before)
        if has_written:
            kind = self._device.type
            autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            self.owed.append((again, autocast, seeds))

    def repeat_writes(self) -> None:
        """As the forward pass ends, and in the order of the backward pass."""
        while self.owed:
            again, autocast, seeds = self.owed.pop()
            with torch.no_grad(), autocast, nullcontext() if seeds is None else seeds.replayed():
                again()


@contextmanager
def in_place_of_checkpoints(checkpoints: Checkpoints | None) -> Iterator[None]:
    intercept_checkpoints(_stand_in)
    before, activity.checkpoints = activity.checkpoints, checkpoints
    try:
        yield
    finally:
        activity.checkpoints = before


def _stand_in(again: Callable[[], Any], keeps_seeds: bool) -> AbstractContextManager[None] | None:
    if not torch.is_grad_enabled() or torch.compiler.is_compiling() or running_pass() >= 0 or has_own_hooks():
        return None
    found = activity.checkpoints if activity.is_inside else activity.scope and activity.scope.open_for(again)
    return None if found is None else found.region(again, keeps_seeds)
