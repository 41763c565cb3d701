"""Seeing which pages the program is about to use, and the tensors that it makes in their likeness."""

from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from remat_opt.torch.activity import activity
from remat_opt.torch.call_rules import BACKWARD_PASSES, LEND, RULES, SHARE, is_lookup, name_of, written_by
from remat_opt.torch.private import modes
from remat_opt.torch.private.modes import Lingering, Modes, linger, unseen_by_dynamo
from remat_opt.torch.state.gradients import paging_partial_gradients
from remat_opt.torch.state.homes import let_system_reclaim
from remat_opt.torch.state.pages import is_pageable
from remat_opt.torch.state.pool import Pool
from remat_opt.torch.tensors import page_of, pages_in, plain_tensors, pools

_OF_LISTS = ("_foreach_", "_fused_", "_amp_foreach_")
_ON_LOADING = torch.Tensor.requires_grad.__set__  # all that a mode sees of `torch.load`
_SET_DATA = torch.Tensor.data.__set__
_LENDING = {x for x, rule in RULES.items() if rule in (LEND, SHARE)} - {_SET_DATA}
_TO_STORAGE = (torch.Tensor.untyped_storage, torch.Tensor.storage)


def watch_uses() -> None:
    """In this thread, for as long as any page is left."""
    if not any(type(x) is Uses for x in Modes.now().function):
        linger([Uses()])


class Uses(Lingering):
    height, stays_on = -1, True

    @property
    def is_over(self) -> bool:  # type: ignore[override]
        return not pools

    @unseen_by_dynamo
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or not pools or modes.is_compiling():
            return func(*args, **kwargs)
        if types and modes.has_own_handler(types):
            return NotImplemented  # the subclass comes back with calls on plain tensors
        is_outside = not activity.is_inside
        if func == _ON_LOADING:
            _adopt([x for x in args if is_outside and type(x) is torch.Tensor], (), [*pools])
        elif func in _LENDING or (is_outside and func in _TO_STORAGE):
            for page in pages_in(args[:1]):
                page.pool.lend(page, for_ever=RULES.get(func) == SHARE)
        elif func in BACKWARD_PASSES:
            with paging_partial_gradients(() if kwargs.get("create_graph") else args[0]):
                return func(*args, **kwargs)
        elif not (is_lookup(func) or func == _SET_DATA):
            is_list = is_outside and name_of(func).startswith(_OF_LISTS)
            return (_call_by_parts if is_list else _call)(func, args, kwargs)
        return func(*args, **kwargs)


def _call(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    given, is_outside = (*args, *kwargs.values()), not activity.is_inside
    if pages := pages_in(given):
        is_fused = name_of(func).startswith("_fused_")  # it writes all its lists but the gradients
        written = pages_in((args[0], *args[2:]) if is_fused else (written_by(func, args, kwargs),))
        result = max(x.size for x in pages) * (is_outside and not written)
        for pool, own in groupby(pages, lambda x: x.pool):
            pool.use([*own], written, result)
    returned = func(*args, **kwargs)
    if pages and func is torch.Tensor.copy_ and is_outside:
        _let_go_of_checkpoint(args[1])
    # Another model may have weights of the same shapes, and is none of our business.
    # An optimizer moves its state as it loads it.
    is_moved = func is torch.Tensor.to and type(args[0]) is torch.Tensor
    if is_outside:
        _adopt(returned, given, [x.pool for x in pages] or [x for x in [*pools] if is_moved or x.is_updating])
    if pages and torch.is_autocast_enabled(pages[0].pool.device.type):
        torch.clear_autocast_cache()  # which would come to hold a copy of every weight
    return returned


def _call_by_parts(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """An operation on lists treats each place alone, so each place that has a page gets its own call."""
    lists = [x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple) and x]
    if not lists or any(len(x) != len(lists[0]) for x in lists):
        return _call(func, args, kwargs)
    count, takes_scalars = len(lists[0]), name_of(func).startswith("_foreach_addc")
    paged = [i for i, place in enumerate(zip(*lists, strict=True)) if pages_in(place)]
    edges = sorted({0, count, *paged, *(i + 1 for i in paged)})

    def part(x: Any, start: int, stop: int) -> Any:
        is_listed = isinstance(x, list | tuple) or (takes_scalars and getattr(x, "shape", None) == (count,))
        return x[start:stop] if is_listed else x

    results = [
        _call(func, [part(x, *span) for x in args], {key: part(x, *span) for key, x in kwargs.items()})
        for span in pairwise(edges)
    ]
    return None if results[0] is None else type(results[0])(x for each in results for x in each)


def _let_go_of_checkpoint(source: Any) -> None:
    """Loading from a mapped file would leave all of it resident."""
    with modes.without_function_modes():
        for x in plain_tensors(source):
            if x.is_cpu and page_of(x) is None and not x.untyped_storage().resizable():
                let_system_reclaim(x.untyped_storage().data_ptr() + x.storage_offset() * x.itemsize, x.nbytes)


def _adopt(returned: Any, given: Sequence[Any], takers: Sequence[Pool]) -> None:
    """A new tensor of a paged weight's shape is most likely state, such as an optimizer's or an average."""
    with modes.without_function_modes():
        for tensor in plain_tensors(returned) if takers else ():
            for pool in (x for x in reversed(takers) if tensor.shape in x.shapes and not x.is_inherited):
                storage = tensor.untyped_storage()
                is_new = (
                    page_of(tensor) is None and tensor.grad_fn is None and storage.nbytes() == tensor.nbytes
                )
                is_new = is_new and not any(x.untyped_storage() is storage for x in plain_tensors(given))
                if is_new and is_pageable(tensor, pool.device):
                    pool.use([pool.add(storage)])
