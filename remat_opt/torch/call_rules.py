"""What a mode does with each of PyTorch's functions, where that can be told without running it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from numbers import Number
from types import BuiltinFunctionType, GetSetDescriptorType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from remat_opt.torch.private.autograd import SETTERS
from remat_opt.torch.private.operators import OPERATOR_TYPES
from remat_opt.torch.private.switches import ATTENTION
from remat_opt.torch.private.tensors import is_plain
from remat_opt.torch.tensors import Layout

# PASS: it allocates nothing, or makes a tensor that is taken as given.
# READ: it shows values to Python, and may take a pointer for that.
# LEND: it hands out a pointer, through which the caller may write now. SHARE: or at any later time.
# INDEX: a view, unless a tensor or a list is among the indices.
# OPEN: its operators are recorded one by one. ENTER: so are the functions that its Python calls.
# ATTEND: switches choose among kernels that take quite different memory.
PASS, READ, LEND, SHARE, INDEX, OPEN, ENTER, ATTEND = range(1, 9)


def _named(names: str, *owners: Any) -> list[Any]:
    return [getattr(owner, name) for name in names.split() for owner in owners if hasattr(owner, name)]


_DESCRIPTIONS = """size dim ndimension numel nelement stride storage_offset element_size is_contiguous __len__
    is_floating_point is_complex get_device __hash__ requires_grad_ register_hook retain_grad is_inference
    const_data_ptr untyped_storage storage is_conj is_neg is_pinned result_type device
    register_post_accumulate_grad_hook
    tensor as_tensor asarray new_tensor from_numpy"""
_VIEWS = """view view_as transpose permute unsqueeze squeeze expand expand_as split chunk unbind narrow select
    t detach unflatten movedim swapaxes as_strided split_with_sizes diagonal __iter__"""
_MAKERS = frozenset(_named("tensor as_tensor asarray new_tensor", Tensor, torch))
_MEMBERS = [x for owner in Tensor.__mro__ for x in vars(owner).values() if type(x) is GetSetDescriptorType]

RULES: dict[Any, int] = {
    **dict.fromkeys([x for member in _MEMBERS for x in (member.__get__, member.__set__)], PASS),
    **dict.fromkeys(_named(f"{_DESCRIPTIONS} {_VIEWS}", Tensor, torch), PASS),
    **dict.fromkeys(SETTERS, PASS),
    **dict.fromkeys(_named("item tolist equal allclose is_nonzero", Tensor, torch), READ),
    **dict.fromkeys(_named("__bool__ __int__ __float__ __index__ __repr__ __format__", Tensor), READ),
    **dict.fromkeys(_named("data_ptr apply_ map_", Tensor), LEND),
    **dict.fromkeys(_named("numpy __array__ __dlpack__ share_memory_ record_stream", Tensor), SHARE),
    Tensor.__cuda_array_interface__.__get__: SHARE,
    Tensor.data.__set__: LEND,
    Tensor.__getitem__: INDEX,
    # A trial would run a backward pass twice, or move the state of cuDNN's dropout.
    **dict.fromkeys((Tensor.backward, *_named("lstm gru rnn_tanh rnn_relu", torch)), OPEN),
    functional.multi_head_attention_forward: ENTER,
    functional.scaled_dot_product_attention: ATTEND,
}

BACKWARD_PASSES = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)

_BUILT_IN = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType, *OPERATOR_TYPES)
_PURE_MODULES = ("torch.nn.functional", "torch.functional", "torch._tensor")
_NUMBERS = (bool, int, float)
_INDICES = frozenset({int, slice, type(None), type(Ellipsis)})
_VALUES = {int, float, bool, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format}
_VALUES |= {type(None), type(Ellipsis), torch.Generator}


def may_try(func: Any) -> bool:
    """Whether all that it does reaches the dispatcher, where a trial can stop it."""
    return isinstance(func, _BUILT_IN) or getattr(func, "__module__", None) in _PURE_MODULES


def attention_now() -> Any:
    """A function of its own for each setting of the switches, so that a change of them is another call."""
    return _attention(*(read() for read, _ in ATTENTION[:4]))


@cache
def _attention(*switches: bool) -> Any:
    def attention(*args: Any, **kwargs: Any) -> Any:
        return functional.scaled_dot_product_attention(*args, **kwargs)

    attention.__module__, attention.__name__ = functional.__name__, f"attention{switches}"
    return attention


def is_lookup(func: Any) -> bool:
    """Whether it only describes a tensor, or gives a view of it."""
    return RULES.get(func) == PASS and func not in _MAKERS


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", str(func))
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


def written_by(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The argument that a call writes, as far as its name says, or None."""
    name = name_of(func)
    is_in_place = name.startswith(("__i", "__set")) if name.endswith("__") else name.endswith("_")
    return args[0] if args and (is_in_place or kwargs.get("inplace")) else kwargs.get("out")


def is_basic(index: Any) -> bool:
    return _INDICES.issuperset(map(type, index)) if type(index) is tuple else type(index) in _INDICES


def options_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """What of a call's arguments can change its traits: flags, and numbers like a probability of 0 or 1."""
    found: list[Any] = [*kwargs]
    for x in (*args, *kwargs.values()) if kwargs else args:
        found.append(x if type(x) is str or (type(x) in _NUMBERS and x in (0, 1)) else (x is None,))
    return found


def roles_of(tensors: Sequence[Tensor]) -> list[Any]:
    """What decides which tensors autocast casts and autograd saves. The last is the first of its aliases."""
    storages = [id(x.untyped_storage()) for x in tensors]
    return [(x.requires_grad, x.dtype, storages.index(key)) for x, key in zip(tensors, storages, strict=True)]


class Arguments:
    """A call's arguments, with a layout in place of each of its `tensors`, so that they can be hashed."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.given = args, kwargs
        self.tensors: list[Tensor] = []
        self.oddities: list[Any] = []  # whatever is neither a plain tensor nor a plain value
        self.described = (*map(self._describe, args), *((k, self._describe(x)) for k, x in kwargs.items()))

    def _describe(self, x: Any) -> Any:
        if type(x) in _VALUES or isinstance(x, Number):
            return x if type(x) is not bool else str(x)  # or it would equal a number
        if isinstance(x, Tensor) and is_plain(x):
            self.tensors.append(x)
            return Layout(x.dtype, x.shape, x.stride(), 0, x.device)
        if type(x) in (list, tuple, torch.Size):
            return tuple(map(self._describe, x))
        if type(x) is slice and not any(isinstance(part, Tensor) for part in (x.start, x.stop, x.step)):
            return "slice", x.start, x.stop, x.step
        self.oddities.append(x)
        return type(x).__name__


def with_tensors(args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Iterator[Any]) -> tuple[Any, Any]:
    """The arguments, with these in place of their plain tensors."""
    return [_replaced(x, tensors) for x in args], {k: _replaced(x, tensors) for k, x in kwargs.items()}


def _replaced(x: Any, tensors: Iterator[Any]) -> Any:
    if type(x) in (list, tuple):
        return type(x)([_replaced(item, tensors) for item in x])
    return next(tensors) if isinstance(x, Tensor) and is_plain(x) else x
