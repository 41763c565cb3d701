"""Watching a step's calls for the products that start a region."""

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from remat_opt.torch.private.autograd import is_below_autograd
from remat_opt.torch.private.modes import leave
from remat_opt.torch.splitting.deferred import DESCRIPTIONS, Deferred, name_of
from remat_opt.torch.splitting.embedding import embed
from remat_opt.torch.splitting.policy import Policy
from remat_opt.torch.splitting.products import Product, is_dense, may_put_off, other_dispatch_modes
from remat_opt.torch.splitting.region import Region


class Catcher(TorchFunctionMode):
    """A region is *open* until the first call that is not its own, which might change its operands."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self._policy = policy
        self._regions: list[weakref.ref[Region]] = []

    def end(self, *, has_failed: bool) -> None:
        leave(self)
        try:
            if not has_failed:
                self.settle()
                for region in filter(None, (reference() for reference in self._regions)):
                    region.finish()
        finally:
            self._policy.is_over, self._policy.tied = True, {}

    def settle(self) -> None:
        """Before a call whose inside no mode will see."""
        if (region := self._open()) is not None:
            region.close("")

    def _open(self) -> Region | None:
        region = self._regions[-1]() if self._regions else None
        return region if region is not None and region.is_open else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or func in DESCRIPTIONS:
            return func(*args, **kwargs)
        result, region = None, self._open()
        if region is not None and (is_below_autograd() or any(Deferred.is_of(region, x) for x in args)):
            return func(*args, **kwargs)
        if (product := Product.of(func, args, kwargs)) is not None:
            result = self._defer(product, region)
        if result is None and region is not None:
            region.close(name_of(func), written=_written(func, args, kwargs))
        takes_heads = self._policy.most_for_a_head < math.inf
        if func is torch.nn.functional.embedding and takes_heads and torch.is_grad_enabled():
            result = embed(self._policy, *args, **kwargs)
        return func(*args, **kwargs) if result is None else result

    def _defer(self, product: Product, region: Region | None) -> Deferred | None:
        policy = self._policy
        is_wanted = torch.is_grad_enabled() or not policy.is_trained
        if not (is_wanted and is_dense(product.rows)) or id(product.weights[0]) in policy.refused:
            return None
        logits_bytes, may_be_chain = policy.logits_bytes(product), policy.may_start_a_chain(product)
        if not (logits_bytes or may_be_chain):
            return None
        if not may_put_off():
            for mode in other_dispatch_modes():
                policy.obstacle = f"Nothing is split under {type(mode).__name__}, which is a dispatch mode."
            return None
        # The products of a gate share their region.
        if region is None or not (may_be_chain and region.may_widen(product.rows)):
            self.settle()
            region = Region(product.rows, policy, may_be_chain=may_be_chain)
            self._regions.append(weakref.ref(region))
        return Deferred.of(region.widen(product, logits_bytes))


def _written(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The tensor that a call's name says it writes, or None."""
    name = name_of(func)
    is_in_place = name.startswith(("__i", "__set")) if name.endswith("__") else name.endswith("_")
    return args[0] if args and (is_in_place or kwargs.get("inplace")) else kwargs.get("out")
