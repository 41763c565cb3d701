"""Seeing each call of the model's own forward pass: PyTorch's functions, custom functions, and operators."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from remat_opt.torch.call_rules import (
    ATTEND,
    ENTER,
    INDEX,
    OPEN,
    PASS,
    READ,
    RULES,
    SHARE,
    attention_now,
    is_basic,
)
from remat_opt.torch.private import autograd, modes
from remat_opt.torch.private.modes import DispatchMode, Modes, unseen_by_dynamo
from remat_opt.torch.private.operators import operator_of
from remat_opt.torch.private.tensors import is_plain
from remat_opt.torch.seals import mark_again, unmarked
from remat_opt.torch.tape.calls import Caller
from remat_opt.torch.tape.scribe import Scribe
from remat_opt.torch.tape.tape import Tape
from remat_opt.torch.tensors import flat, note_use, plain_tensors, pools

_USUAL_TYPES = ((torch.Tensor,), (torch.nn.Parameter,))
_NO_KEYWORDS: Mapping[str, Any] = {}


class Recorder(TorchFunctionMode):
    """`before_custom` may give a custom function's result, or else its arguments. No mode sees inside one."""

    def __init__(
        self, caller: Caller, tape: Tape, scribe: Scribe, before_custom: Callable[..., Any] | None
    ) -> None:
        super().__init__()
        self.caller, self.tape, self._scribe, self._before_custom = caller, tape, scribe, before_custom

    def begin(self) -> None:
        modes.enter_beneath(self, lowest=True)
        autograd.intercept_functions(self.apply)

    def end(self) -> None:
        modes.leave(self)
        self.caller.end()

    @unseen_by_dynamo
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        if types and types not in _USUAL_TYPES and modes.has_own_handler(types):
            return NotImplemented  # the subclass comes back with calls on plain tensors
        if func in RULES:
            rule = RULES[func]
            if rule == PASS or (rule == INDEX and is_basic(args[1])):
                return func(*args, **kwargs) if kwargs else func(*args)
            if rule == ATTEND:
                func = attention_now()
            elif rule != INDEX:
                return self._by_rule(rule, func, args, kwargs or _NO_KEYWORDS)
        kwargs, caller = kwargs or _NO_KEYWORDS, self.caller
        if caller.is_below or modes.is_compiling():
            return func(*args, **kwargs)
        line = caller.line_for(func, func, args, kwargs)
        if (way := line.way) or not line.traits.is_opened:
            return Caller.WAYS[way](caller, line, func, args, kwargs)
        return func(*args, **kwargs) if line.func is None else self.opened(func, args, kwargs)

    def _by_rule(self, rule: int, func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if rule == OPEN:
            return self.opened(func, args, kwargs)
        if rule == ENTER:
            with self:
                return modes.body_of(func)(*args, **kwargs)
        tensors = plain_tensors(args)
        if rule == READ:
            watched, result = unmarked(tensors), func(*args, **kwargs)
            mark_again(watched)
            return result
        if tensors and not self._scribe.is_in_a_library():
            self.tape.expose(tensors[0], is_shared=rule == SHARE)
            if func is torch.Tensor.record_stream:
                self._scribe.set_aside([self.tape.slot_of(tensors[0])])
        return func(*args, **kwargs)

    def opened(self, func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Record the operators inside a call that hides much, or that cannot be rerun whole."""
        if self.caller.is_below:
            return func(*args, **kwargs)
        self.caller.is_below = True
        try:
            with _Operators(self):
                return func(*args, **kwargs)
        finally:
            self.caller.is_below = False

    @unseen_by_dynamo
    def apply(self, function: Any, args: Any, kwargs: Mapping[str, Any], is_recorded: bool = True) -> Any:
        """A custom autograd function is one call, if a trial has shown that it can be rerun whole."""
        caller = self.caller
        is_inner = (
            caller.is_below or caller.pending is not None or function.__module__.startswith("remat_opt.")
        )
        if self._before_custom is not None and not is_inner:
            result, args = self._before_custom(function, args)
            if result is not None:
                return result
        func = partial(autograd.apply_plainly, function)
        with modes.without_function_modes():
            is_usual = all(is_plain(x) for x in flat(args) if isinstance(x, torch.Tensor))
        if is_usual and not is_inner:
            if pools:
                note_use(args)
            with Modes.of_the_caller().in_force(), autograd.not_intercepted():
                if not is_recorded:
                    return func(*args, **kwargs)
                line = caller.line_for(function, func, args, kwargs)
                if not line.traits.is_opened:
                    return caller.run(line, func, args, kwargs)
        return func(*args, **kwargs)

    def apply_unrecorded(self, function: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        return self.apply(function, args, kwargs, is_recorded=False)


class _Operators(DispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._caller, self._tape = recorder.caller, recorder.tape

    @unseen_by_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = operator_of(func), kwargs or _NO_KEYWORDS
        if operator.has_schema and any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # the subclass comes back with operations on its parts
        with modes.without_function_modes():
            if operator.changes_layout and is_plain(args[0]):
                self._tape.forget_layout(args[0])
            line = None if operator.touches_no_values else self._caller.line_for(func, func, args, kwargs)
            if line is None or line.traits.is_opened:
                return func(*args, **kwargs)
            return Caller.WAYS[line.way](self._caller, line, func, args, kwargs)
