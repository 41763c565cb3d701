"""A call with no gradients. Nothing in it can be recomputed, but its head and wide layers can be split."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch

from remat_opt.torch.private.modes import enter_beneath, leave
from remat_opt.torch.private.modules import keeping_fast_paths
from remat_opt.torch.runtime.table import AMPLE
from remat_opt.torch.tape.executor import Model, TapeExecutor
from remat_opt.torch.tape.watcher import Watcher
from remat_opt.torch.tensors import leaves_of, plain_tensors, tensors_in

_MOST_PATTERNS = 4000


class Inference:
    def __init__(self, tape: TapeExecutor) -> None:
        self._tape = tape
        self._peaks: dict[Hashable, tuple[int, int]] = {}  # by pattern: the elements of a call, and its peak

    def run(self, model: Model, forward: Any, args: Any, kwargs: Any, quick: Callable[..., Any]) -> Any:
        """`quick` stands in for `forward` where there is room to spare."""
        tape, outside = self._tape, self._tape.outside
        if not outside.counts and (tape.latest is None or tape.limits.always_fits):
            return quick(*args, **kwargs)
        start = tape.start(model, forward, leaves_of((args, kwargs)), is_trained=False)[0]
        footprint, look = start.footprint, start.look
        budget = start.budget or footprint.total + (tape.latest.capacity if tape.latest else 0)
        room = budget - footprint.total - footprint.beside()
        elements, peak = self._peaks.get(look.pattern, (1, math.inf))
        expected = peak * max(1, look.elements / elements) ** 2
        if not outside.has_a_step():
            tape.paging.begin_step(room - (expected if expected < room else 0), is_trained=False)
        if not outside.has_a_step() and AMPLE * expected < room:
            returned = quick(*args, **kwargs)
            made = [
                x for x in plain_tensors(tensors_in(returned)) if outside.counts and not footprint.counts(x)
            ]
            outside.ledger.add(x.untyped_storage() for x in made)
            return returned
        outside.note_call(tape.catalog(start.device), budget)
        before = outside.peak = outside.ledger.live[start.device]
        catcher, watcher = tape.splitter.for_inference(start.parameters, room), Watcher(outside, lambda: True)
        outside.inference, has_failed = start, True
        try:
            for mode in filter(None, (watcher, catcher)):
                enter_beneath(mode)
            with keeping_fast_paths():
                returned, has_failed = forward(*args, **kwargs), False
        finally:
            try:
                if catcher is not None:
                    catcher.end(has_failed=has_failed)
            finally:
                leave(watcher)
                outside.end_inference()
        if len(self._peaks) > _MOST_PATTERNS:
            self._peaks.clear()
        self._peaks[look.pattern] = look.elements, outside.peak - before
        return returned


def is_trained(module: torch.nn.Module, arguments: Any) -> bool:
    """Whether a call of it could build a graph."""
    is_given = torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(arguments))
    return is_given or (torch.is_grad_enabled() and any(x.requires_grad for x in module.parameters()))
