"""What a kind of call does, and the dispatch mode that finds it out in a trial."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from remat_opt.torch.call_rules import with_tensors
from remat_opt.torch.costs import Kernel, estimate
from remat_opt.torch.private import switches
from remat_opt.torch.private.modes import DispatchMode, unseen_by_dynamo
from remat_opt.torch.private.operators import Operator, operator_of
from remat_opt.torch.private.switches import Switch
from remat_opt.torch.tensors import Layout, flat, plain_tensors

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot")
_BOOKKEEPING = ("clone", "copy_", "_to_copy", "fill_", "zero_")


@dataclass(eq=False)
class Traits:
    """Shared by the calls that differ only in sizes. Tensors go by their position among the arguments'."""

    name: str = ""  # of its main kernel
    kernels: str = ""
    is_opened: bool = False  # its operators are recorded one by one, and the other traits do not apply
    may_rerun: bool = True
    has_results: bool = True
    written: list[int] = field(default_factory=list)
    communicates: bool = False
    draws: bool = False
    draws_elsewhere: bool = False  # than from the device's generator
    switches: tuple[Switch, ...] = ()
    is_custom: bool = False  # so its reruns are checked
    varying: frozenset[int] = frozenset()  # outputs that differ from run to run, and so are kept
    has_state: bool = False  # they differ by more than rounding
    needs_history: bool = False  # autograd saves values inside it, or changes its kernels
    is_composite: bool = False  # with other strides, autograd may change its kernels after all
    selects: bool = False  # the size of its result depends on values, such as those of a mask
    casts: dict[int, Any] = field(default_factory=dict)  # by saved tensor: its argument, and its dtype
    cached_casts: list[int] = field(default_factory=list)  # arguments whose cast is not saved
    takes_pointers: bool = False  # to its arguments, which clears their marks though it only reads

    def forbid(self) -> None:
        self.may_rerun = False


class Untriable(BaseException):
    """Ends a trial before an effect that it could not take back. No `except Exception` must catch it."""

    def __init__(self, written: int | None = None) -> None:
        self.written = written  # the argument that a further trial must copy


class Inspector(DispatchMode):
    """Lists the kernels of a call on `tensors`, of which it may write those at the positions `copied`."""

    def __init__(self, tensors: Sequence[torch.Tensor], copied: Sequence[int], *, is_trusted: bool) -> None:
        """Compiled code `is_trusted` to write only its own buffers, which no dispatcher sees it make."""
        super().__init__()
        self._tensors, self._is_trusted = tensors, is_trusted
        self._positions = {id(x.untyped_storage()): i for i, x in enumerate(tensors)}
        self._writable = {id(tensors[i].untyped_storage()) for i in copied}
        self.operators: list[Operator] = []
        self.casts: dict[int, tuple[int, torch.dtype]] = {}  # by the id of their storage
        self.births: dict[int, int] = {}  # likewise: which result it is, since an id may be used again
        self.cast_arguments: set[int] = set()
        self.draws = self.races = self.writes_parts = False
        self.seconds = 0.0  # by a roofline

    @unseen_by_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = operator_of(func), kwargs or {}
        if operator.has_hidden_effects or operator.changes_layout:
            raise Untriable
        if operator.touches_no_values:
            return func(*args, **kwargs)
        for tensor in plain_tensors(operator.written(args, kwargs)):
            key = id(tensor.untyped_storage())
            self.casts.pop(key, None)
            if key not in self._writable and (key in self._positions or not self._is_trusted):
                own = (i for i, x in enumerate(self._tensors) if _is_same(x, tensor))
                raise Untriable(next(own, self._positions.get(key)))
            self.writes_parts |= tensor.nbytes < tensor.untyped_storage().nbytes()
        result = func(*args, **kwargs)
        self._note(operator, args, kwargs, result)
        return result

    def _note(self, operator: Operator, args: Any, kwargs: Mapping[str, Any], result: Any) -> None:
        self.operators.append(operator)
        made = plain_tensors(result)
        on_accelerator = any(not x.is_cpu for x in made)
        self.draws |= operator.draws(args, kwargs)
        self.races |= operator.races(args, kwargs, on_accelerator=on_accelerator)
        for key in (id(x.untyped_storage()) for x in made):
            self.casts.pop(key, None)
            if key not in self._positions:
                self._writable.add(key)
                self.births[key] = len(self.births) + len(self.operators)
        if operator.name == "_to_copy" and kwargs.keys() == {"dtype"}:
            position = next((i for i, x in enumerate(self._tensors) if _is_same(x, args[0])), None)
            if position is not None:
                self.casts[id(result.untyped_storage())] = position, result.dtype
                self.cast_arguments.add(position)
        if made and len(made) == sum(isinstance(x, torch.Tensor) for x in flat(result)):
            described = with_tensors(args, kwargs, map(Layout.of, plain_tensors((*args, *kwargs.values()))))
            self.seconds += estimate(Kernel(operator.func, *described), result).seconds

    @property
    def work(self) -> list[Operator]:
        return [x for x in self.operators if not x.only_allocates]

    def traits(self, tensors: Sequence[torch.Tensor], device: torch.device) -> Traits:
        heavy = [x for x in self.work if not x.is_pointwise and x.name not in _BOOKKEEPING]
        main = heavy[:1] or self.work[-1:] or self.operators[:1]
        found = switches.DEFAULT_DTYPE * (not any(x.is_floating_point() for x in tensors))
        if heavy:
            found += switches.CPU_PRODUCTS if device.type == "cpu" else switches.CUDA_PRODUCTS
        if any(x.name not in _PRODUCTS for x in heavy) or any("gelu" in x.name for x in self.work):
            found += switches.LIBRARIES + switches.DETERMINISM
        if any("attention" in x.name or "softmax" in x.name for x in heavy):
            found += switches.ATTENTION
        return Traits(
            name=main[0].name if main else "",
            kernels=", ".join(dict.fromkeys(str(x.func) for x in self.work or self.operators)),
            may_rerun=not self.races,
            draws=self.draws,
            switches=found,
            is_custom=any(x.is_custom and not x.is_ours for x in self.operators),
            is_composite=bool(heavy),
            selects=any(x.has_dynamic_shape for x in self.operators),
            # A CPU kernel that asks for a pointer inside its parallel loop fails on a marked tensor.
            takes_pointers=device.type == "cpu" and any(x.name not in _PRODUCTS for x in heavy),
        )


def _is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.untyped_storage() is other.untyped_storage() and Layout.of(one) == Layout.of(other)
