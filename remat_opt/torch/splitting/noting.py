"""Telling whether a call on a deferred value treats each row alone, and noting it if so."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
from torch.nn import functional

from remat_opt.torch.private.modes import unrecorded
from remat_opt.torch.splitting import endings
from remat_opt.torch.splitting.products import is_dense, may_put_off
from remat_opt.torch.splitting.region import Value
from remat_opt.torch.splitting.steps import ELEMENT_WISE, ON_LOGITS, Step

Arguments = Sequence[Any]
Keywords = Mapping[str, Any]

_CONSTANTS = (int, float, bool, str, type(None))


def note(func: Any, value: Value, args: Arguments, kwargs: Keywords) -> Any:
    """For `func(value, *args, **kwargs)`: values, or a tensor if the rows are narrow again, or None."""
    rule = _RULES.get(func)
    if rule is None or value.region.is_bypassed or not may_put_off():
        return None
    if torch.is_grad_enabled() != value.region.has_grad and rule is not endings.cross_entropy:
        return None
    has_tensors = any(isinstance(x, torch.Tensor | Value) for x in (*args, *kwargs.values()))
    return None if has_tensors and rule not in _TAKING_TENSORS else rule(func, value, args, kwargs)


def _tried(func: Any, values: Sequence[Value], args: Arguments, kwargs: Keywords) -> Any:
    """On no rows, PyTorch itself gives the width and the dtype, and refuses bad arguments."""
    with unrecorded():
        return func(*(x.rows.new_empty(0, x.step.width, dtype=x.step.dtype) for x in values), *args, **kwargs)


def _is_last(value: Value) -> bool:
    return value.axis == len(value.shape) - 1


def _goes_on_as_a_chain(value: Value) -> bool:
    region = value.region
    region.rule_out_head()
    return region.may_be_chain and not region.policy.is_over


def _element_wise(func: Any, value: Value, args: Arguments, kwargs: Keywords) -> Value | None:
    """Its second argument may be a value with the same rows, or a constant for each column."""
    other: Any = args[0] if args else None
    sources, operands = [value], list[torch.Tensor]()
    if isinstance(other, Value) and other.region is value.region and other.rows is value.rows:
        sources, args = [value, other], args[1:]
    elif is_dense(other) and _is_last(value) and other.dim() <= len(value.shape) and not other.requires_grad:
        is_vector = other.shape[-1:] == value.shape[-1:] == (other.numel(),)
        operands, args = ([other], args[1:]) if is_vector else ([], args)
    if any(type(x) not in _CONSTANTS for x in (*args, *kwargs.values())):
        return None
    is_in_place, name = kwargs.get("inplace"), ELEMENT_WISE[func]
    if (sources[-1].shape, sources[-1].axis) != (value.shape, value.axis) or (
        is_in_place and value.is_shared
    ):
        return None
    dtype = _tried(func, sources, [*(x.reshape(-1) for x in operands), *args], kwargs).dtype
    options = {key: x for key, x in kwargs.items() if key != "inplace"}
    step = Step(name, [x.index for x in sources], dtype, value.step.width, len(operands), args, options)
    if (step.name not in ON_LOGITS or len(sources) > 1) and not _goes_on_as_a_chain(value):
        return None
    constants = [x.flatten().clone() for x in operands]  # the caller may change its own
    index = value.region.add(step, lambda *tensors: func(*tensors, *args, **kwargs), constants)
    if not is_in_place:
        return replace(value, index=index, is_shared=False)
    value.index = index
    return value


def _dropout(func: Any, value: Value, args: Arguments, kwargs: Keywords) -> Value | None:
    is_off = not args and (kwargs["p"] == 0 or (0 < kwargs["p"] <= 1 and not kwargs["training"]))
    return value if is_off else None


def _same_rows(value: Value, call: Callable[..., Any], dtype: torch.dtype = None, **changes: Any) -> Value:
    """A step that changes no number, but for a cast's rounding."""
    step = Step("same", [value.index], dtype or value.step.dtype, value.step.width)
    is_shared = step.dtype == value.step.dtype
    value.is_shared |= is_shared
    return replace(value, index=value.region.add(step, call), is_shared=is_shared, **changes)


def _cast(func: Any, value: Value, args: Arguments, kwargs: Keywords) -> Value | None:
    like: Any = None if "memory_format" in kwargs else _tried(func, [value], args, kwargs)
    if not (is_dense(like) and like.device == value.rows.device):
        return None
    if like.dtype == value.step.dtype and func is not torch.Tensor.contiguous and not (args[1:] or kwargs):
        return value
    return _same_rows(value, lambda x: func(x, *args, **kwargs), like.dtype)


def _reshape(func: Any, value: Value, args: Arguments, kwargs: Keywords) -> Value | None:
    with unrecorded():
        like = func(torch.empty(value.shape, dtype=value.step.dtype, device="meta"), *args, **kwargs)
    if not _is_last(value) or like.dtype != value.step.dtype or like.shape[-1:] != value.shape[-1:]:
        return None
    shape = tuple(like.shape)
    return _same_rows(value, lambda x: func(x, *args, **kwargs), shape=shape, axis=len(shape) - 1)


def _moved(value: Value, call: Callable[..., Any], axis: int) -> Value:
    """The input's rows are moved in its place. `axis` is where the wide one goes."""
    others = (size for i, size in enumerate(value.shape) if i != value.axis)
    rows = call(value.rows.reshape(*others, value.rows.shape[-1]).movedim(-1, value.axis))
    axis %= rows.dim()
    shape = tuple(value.step.width if i == axis else size for i, size in enumerate(rows.shape))
    return _same_rows(value, call, shape=shape, axis=axis, rows=rows.movedim(axis, -1))


def _transpose(func: Any, value: Value, args: Arguments, kwargs: Keywords) -> Value:
    with unrecorded():
        marked = torch.empty([1 + (i == value.axis) for i in range(len(value.shape))], device="meta")
        axis = func(marked, *args, **kwargs).shape.index(2)
    return _moved(value, lambda x: func(x, *args, **kwargs), axis)


def _index(func: Any, value: Value, args: Arguments, kwargs: Keywords) -> Value | None:
    indices = args[0] if isinstance(args[0], tuple) else (args[0],)
    if not all(x is None or x is Ellipsis or type(x) in (int, slice, torch.Tensor) for x in indices):
        return None
    masks = (torch.bool, torch.uint8)
    used = sum(x.dim() if getattr(x, "dtype", None) in masks else x is not None for x in indices)
    stops_short = used < len(value.shape) and not any(x is Ellipsis for x in indices)
    if not (_is_last(value) and (stops_short or (type(indices[-1]) is slice and indices[-1] == slice(None)))):
        return None
    copies = tuple(x.clone() if isinstance(x, torch.Tensor) else x for x in indices)
    return _moved(value, itemgetter(copies), -1)


def _cut(func: Any, value: Value, args: Arguments, kwargs: Keywords) -> tuple[Value, ...] | None:
    is_across = bool(args) and [*args[1:], *kwargs.values()] in ([-1], [value.axis])
    if not (is_across and _is_last(value) and _goes_on_as_a_chain(value)):
        return None
    widths, region = [x.shape[-1] for x in _tried(func, [value], [args[0], -1], {})], value.region
    cut = Step("cut", [value.index], value.step.dtype, value.step.width, args=[widths])
    source, value.is_shared = region.add(cut, lambda x: x.split(widths, -1)), True
    parts = (Step("part", [source], cut.dtype, width, args=[i]) for i, width in enumerate(widths))
    return tuple(
        replace(value, index=region.add(x, itemgetter(*x.args)), shape=(*value.shape[:-1], x.width))
        for x in parts
    )


def _named(names: str, rule: Callable[..., Any]) -> dict[Any, Callable[..., Any]]:
    found = (getattr(owner, name, None) for name in names.split() for owner in (torch, torch.Tensor))
    return dict.fromkeys(filter(callable, found), rule)


_TAKING_TENSORS = (_element_wise, _index, endings.narrowing_product, endings.cross_entropy)
_RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(ELEMENT_WISE, _element_wise),
    **_named("to type float double half bfloat16 contiguous", _cast),
    **_named("view reshape flatten squeeze unsqueeze", _reshape),
    **_named("transpose permute movedim", _transpose),
    **_named("chunk split", _cut),
    torch.Tensor.__getitem__: _index,
    functional.dropout: _dropout,
    functional.linear: endings.narrowing_product,
    torch.addmm: endings.narrowing_product,
    functional.cross_entropy: endings.cross_entropy,
}
