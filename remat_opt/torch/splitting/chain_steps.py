"""Telling whether a call on a chain's tensors treats each row alone, and noting it if so."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

from remat_opt.torch.private.modes import (
    unrecorded,
)
from remat_opt.torch.splitting.chain import Chain
from remat_opt.torch.splitting.links import ELEMENT_WISE, VIEWS, Link
from remat_opt.torch.splitting.wide import DeferredWide

_Tensor = torch.Tensor
_CONSTANTS = (int, float, bool, str, type(None))
_RESHAPES = (_Tensor.view, _Tensor.reshape, _Tensor.flatten, torch.reshape, torch.flatten)
_CUTS = {_Tensor.chunk: "chunk", torch.chunk: "chunk", _Tensor.split: "split", torch.split: "split"}
_CASTS = (_Tensor.to, _Tensor.float, _Tensor.double, _Tensor.half, _Tensor.bfloat16)


def is_of(chain: Chain, value: Any) -> bool:
    return type(value) is DeferredWide and value._member.chain is chain


def after_step(chain: Chain, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What stands for the call's result, or None. The first argument is the chain's."""
    first, *rest = args
    if func in ELEMENT_WISE:
        tensors = [first, rest.pop(0)] if rest and is_of(chain, rest[0]) else [first]
        if all(type(x) in _CONSTANTS for x in (*rest, *kwargs.values())) and first.shape == tensors[-1].shape:
            link = Link(ELEMENT_WISE[func], [x._member.index for x in tensors], rest, dict(kwargs))
            return _in_place(chain, link, first) if kwargs.get("inplace") else _noted(chain, link, first)
    elif func is functional.dropout:
        return (
            first
            if not rest and (kwargs["p"] == 0 or (0 < kwargs["p"] <= 1 and not kwargs["training"]))
            else None
        )
    elif any(isinstance(x, _Tensor) for x in (*rest, *kwargs.values())):
        return None
    elif func in _RESHAPES:
        with unrecorded():
            like = func(torch.empty(first.shape, dtype=first.dtype, device="meta"), *rest, **kwargs)
        if like.dtype == first.dtype and like.dim() > 1 and like.shape[-1] == first.shape[-1]:
            link = Link("reshape", [first._member.index], [tuple(like.shape)])
            return DeferredWide.of(chain, chain.add(link, chain.samples[first._member.index]), like.shape)
    elif func in _CUTS and rest and [*rest[1:], *kwargs.values()] in ([-1], [first.dim() - 1]):
        return _cut(chain, _CUTS[func], first, rest[0])
    elif func in _CASTS and not kwargs and all(type(x) is torch.dtype for x in rest):
        dtype = _sample(func, chain.samples[first._member.index], *rest).dtype
        if dtype == first.dtype:
            return first
        if dtype.is_floating_point:
            link = Link("cast", [first._member.index], [str(dtype).removeprefix("torch.")])
            return _noted(chain, link, first)
    return None


def _sample(func: Callable[..., Any], *args: Any) -> Any:
    """PyTorch itself gives the width and the dtype, autocast included, and refuses bad arguments."""
    with unrecorded():  # it is no part of the step
        return func(*args)


def _add(chain: Chain, link: Link) -> int:
    return chain.add(link, _sample(link.apply, *(chain.samples[x] for x in link.sources)))


def _noted(chain: Chain, link: Link, like: torch.Tensor) -> DeferredWide:
    index = _add(chain, link)
    return DeferredWide.of(chain, index, (*like.shape[:-1], chain.samples[index].shape[-1]))


def _in_place(chain: Chain, link: Link, tensor: DeferredWide) -> DeferredWide | None:
    """Only where no other tensor shares its memory."""
    index = tensor._member.index
    if any(x.function in VIEWS and (own == index or index in x.sources) for own, x in enumerate(chain.links)):
        return None
    tensor.become(_add(chain, link))
    return tensor


def _cut(chain: Chain, name: str, tensor: DeferredWide, sizes: Any) -> tuple[DeferredWide, ...] | None:
    if type(sizes) in (list, tuple) and all(type(x) is int for x in sizes):
        sizes = list(sizes)
    elif type(sizes) is not int:
        return None
    index = _add(chain, Link(name, [tensor._member.index], [sizes]))
    return tuple(_noted(chain, Link("item", [index], [x]), tensor) for x in range(len(chain.samples[index])))
