"""Paging the gradients of paged weights, as the backward pass makes them."""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from remat_opt.torch.private import modes
from remat_opt.torch.private.autograd import post_accumulate_hooks
from remat_opt.torch.private.modes import unseen_by_dynamo
from remat_opt.torch.private.tensors import is_plain
from remat_opt.torch.state.pages import Page, is_pageable
from remat_opt.torch.state.pool import Pool
from remat_opt.torch.tensors import page_of, pages_in, tensors_in


class GradientHook:
    """Pages a parameter's gradient. It holds no reference to the parameter, which would hinder a swap."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self._page: Any = type(None)  # the gradient's, weakly
        before = torch.utils.hooks.unserializable_hook(lambda _: self._before())
        self._handles = parameter.register_hook(before), parameter.register_post_accumulate_grad_hook(self)

    @staticmethod
    def of(parameter: torch.Tensor) -> "GradientHook | None":
        hooks = post_accumulate_hooks(parameter) or {}
        return next((x for x in hooks.values() if type(x) is GradientHook), None)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    @unseen_by_dynamo
    def _before(self) -> None:
        if (page := self._page()) is not None and page.storage is not None:
            page.pool.use([page], [page])

    @unseen_by_dynamo
    def __call__(self, parameter: torch.Tensor) -> None:
        if (page := self.note(parameter)) is not None:
            page.pool.use([page], [page])
            page.pool.check()

    def note(self, parameter: torch.Tensor) -> Page | None:
        with modes.without_function_modes():
            owner, gradient = page_of(parameter), parameter.grad
            if owner is None or gradient is None or gradient.requires_grad:
                return None
            if not is_pageable(gradient, owner.pool.device):
                return None
            page: Page = owner.pool.add(gradient.untyped_storage(), self)
        self._page = weakref.ref(page)
        return page


@contextmanager
def paging_partial_gradients(roots: Any) -> Iterator[None]:
    """Autograd holds the gradient of a weight's last use until it has that of the first."""
    with ExitStack() as hooks:
        with modes.without_function_modes():
            for leaf, uses in _uses_of_leaves(roots).items():
                if len(uses) > 1 and (page := page_of(leaf.variable)) is not None:
                    total = _Sum(page.pool, len(uses))
                    for node, position in uses:
                        hooks.enter_context(node.register_hook(partial(total.take, position)))
        yield


def _uses_of_leaves(roots: Any) -> dict[Any, list[tuple[Any, int]]]:
    seen = {x.grad_fn for x in tensors_in(roots)} - {None}
    pending, uses = [*seen], defaultdict[Any, list[tuple[Any, int]]](list)
    while pending:
        for position, (target, _) in enumerate((node := pending.pop()).next_functions):
            if hasattr(target, "variable"):
                uses[target].append((node, position))
            elif target is not None and target not in seen:
                seen.add(target)
                pending.append(target)
    return uses


class _Sum:
    """The part that comes first is paged. Later ones but the last are added to it here, in autograd's order.

    Autograd would make a new tensor for each sum, which nothing sees.
    """

    def __init__(self, pool: Pool, count: int) -> None:
        self._pool, self._missing = pool, count
        self._total: torch.Tensor | None = None

    @unseen_by_dynamo
    def take(self, position: int, made: Sequence[Any], _: Any) -> tuple[Any, ...] | None:
        self._missing, part, pool, total = self._missing - 1, made[position], self._pool, self._total
        with modes.unrecorded():
            if self._missing <= 0 or not (part is None or is_plain(part)):
                self._missing, self._total = 0, None
            elif part is not None and total is not None:
                pool.use(pages := pages_in([total]), pages)
                total.add_(part)
                return (*made[:position], None, *made[position + 1 :])
            elif part is not None:
                if self._missing > 1:  # another node may have been given the same tensor
                    pool.use([], result=part.nbytes)
                    part = self._total = part.clone()
                if is_pageable(part, pool.device):
                    pool.use([pool.add(part.untyped_storage())])
                return (*made[:position], part, *made[position + 1 :])
        return None
