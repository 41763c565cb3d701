"""Noting a call in place of running it, if each of its operators treats each row alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx.node import map_aggregate

from remat_opt.torch.private.modes import unrecorded
from remat_opt.torch.private.operators import operator_of
from remat_opt.torch.private.tensors import is_plain
from remat_opt.torch.splitting.operation import Operation, require
from remat_opt.torch.splitting.operators import Fake, Trace, trace_of
from remat_opt.torch.splitting.policy import Policy
from remat_opt.torch.splitting.rules import symbols_of
from remat_opt.torch.splitting.terms import Given, Symbol
from remat_opt.torch.splitting.values import Call, Value


def note(policy: Policy, func: Any, leaves: Sequence[Any], structure: Any) -> tuple[list[Any], Any, bool]:
    """`leaves` are its arguments, with a value for each deferred tensor. With none, it starts a region.

    Returns its results as values or whole terms, their structure, and whether it writes its first argument.
    """
    with unrecorded():
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        values = [x for x in leaves if type(x) is Value]
        device = values[0].call.device if values else tensors[0].device
        require(*(is_plain(x) and (x.device == device or not x.dim()) for x in tensors))
        require(*(x.call.device == device for x in values))
        described = [*map(_described, leaves)]
    require(trace := trace_of(func, described, structure, device))
    with unrecorded():
        leaves = [policy.given(x) if isinstance(x, torch.Tensor) else x for x in leaves]
    arguments = [x for x in leaves if type(x) in (Value, Given)]
    symbols, writes = _interpreted(trace, [*map(_symbol, arguments)], device, starts=not values)
    # Such a name with no operator, as `requires_grad_`, changes the tensor in a way that no trace shows.
    require(writes or not (name := getattr(func, "__name__", "")).endswith("_") or name.endswith("__"))
    for x in arguments[:writes]:
        require(x.is_alone(), not x.is_bypassed, torch.is_grad_enabled() or not x.symbol.term.requires_grad)
    call, pairs = Call(policy, func, leaves, structure, device), zip(trace.arguments, arguments, strict=True)
    viewed = {x.storage: y for x, y in pairs if type(y) is Value and not writes}
    results = enumerate(zip(trace.results, symbols, strict=True))
    made = [
        Value(call, i, x, viewed.get(fake.storage)) if x.term.width else x.term for i, (fake, x) in results
    ]
    return made, trace.structure, writes


def _described(x: Any) -> Any:
    if type(x) is Value:
        return x.symbol.shape, x.symbol.dtype, x.call.device
    return (tuple(x.shape), x.dtype, x.device) if isinstance(x, torch.Tensor) else x


def _symbol(argument: Any) -> Symbol:
    x = argument.symbol if type(argument) is Value else Symbol(argument, argument.shape, argument.dtype)
    return x if torch.is_grad_enabled() or not x.term.requires_grad else replace(x, term=x.term.detached())


def _interpreted(
    trace: Trace, arguments: list[Symbol], device: torch.device, *, starts: bool
) -> tuple[Any, bool]:
    symbols, writes = dict(zip(trace.arguments, arguments, strict=True)), False

    def symbol_of(x: Any) -> Any:
        require(type(x) is not Fake or x in symbols)  # or a write has changed it since
        return symbols[x] if type(x) is Fake else x

    for func, args, kwargs, results in trace.operators:
        given, written = map_aggregate((args, kwargs), symbol_of), operator_of(func).written(args, kwargs)
        require(func := operator_of(func).out_of_place() if written else func)
        made = symbols_of(op := Operation(func, given[0], given[1], results), device, starts=starts)
        for target in written:
            if any(x.storage == target.storage for x in trace.arguments):
                require(writes := [target] == trace.arguments[:1] == trace.results, arguments[0].term.width)
            if any(x.shape and x.dtype not in (target.dtype, torch.bool) for x in op.symbols):
                made = [replace(made[0], term=made[0].term.cast(target.dtype))]
            symbols = {x: y for x, y in symbols.items() if x.storage != target.storage}
        symbols.update(zip(results, made, strict=True))
    return [*map(symbol_of, trace.results)], writes
