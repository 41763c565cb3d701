"""Having Dynamo capture a model's call as one graph. It guards the graph and replays the code's effects."""

import logging
import os
import random
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import count
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import fx

from remat_opt.torch.private.compilers import captured_objects, dynamo_settings, forget_traces, refusal_in
from remat_opt.torch.private.modes import Modes
from remat_opt.torch.traced.call import Call, Request, Source, the_loss
from remat_opt.torch.traced.origins import NOTHING_TO_TRAIN, Refusal, Site, layers_of

MOST_TRACES = 32
_numbers = count()


class _Running(threading.local):
    request: Any = None
    on_graph: Any = None


_running = _Running()


class _Stop(BaseException):
    """Ends a call at its graph, before any of its effects."""


def is_capturing() -> bool:
    """A wrapped part of the model then belongs to the outer graph."""
    return _running.on_graph is not None


def _entry(forward: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        raise Refusal("A trace needs torch.compile, which is switched off here. Switch it on")
    returned = forward(*args, **kwargs)
    if isinstance(returned, dict) and isinstance(returned.get("loss"), torch.Tensor):
        the_loss(returned["loss"])
    return returned


class Whole:
    """With `lengths_vary`, an axis whose length has changed becomes symbolic."""

    def __init__(self, device: torch.device | str | None, *, lengths_vary: bool = False) -> None:
        self._device, self._dynamic, self.has_effects = device, None if lengths_vary else False, False
        self._traces, self._name = 0, f"step_{next(_numbers)}"  # Dynamo notes varying lengths by it
        self._compiled: Any = None
        self._watched: dict[int, tuple[weakref.ref[Any], Any]] = {}

    def run(self, request: Request, run: Callable[[Call], Any]) -> Any:
        """`run` stands in for the graph."""

        if self._compiled is None or self._traces > MOST_TRACES or self._is_stale():
            self._start_afresh()
        modes, before = Modes.now().dispatch, (_running.request, _running.on_graph)

        def on_graph(source: Source, *inputs: Any) -> Any:
            call = Call(source, inputs, self._device, request)
            with _dispatching_by(modes):
                return run(call) if call.is_trained else source.module(*inputs)

        _running.request, _running.on_graph = request, on_graph
        try:
            with dynamo_settings(2 * MOST_TRACES), _dispatching_by(()):
                return self._compiled(*request[1:])
        except Exception as error:
            if (place := refusal_in(error)) is None:
                raise
            if any(x.requires_grad for x in request.tensors()):
                raise Site.of(layers_of(request.model), *place).untraceable(error) from error
        finally:
            _running.request, _running.on_graph = before
        return request.forward(*request.args, **request.kwargs)  # a frozen model needs no trace

    def inspect(self, request: Request, look: Callable[[Call], Any]) -> Any:
        """What `look` makes of the call of the graph. The model stays as it was."""
        found = []

        def stop(call: Call) -> None:
            found.append(look(call))
            raise _Stop

        with suppress(_Stop), torch.enable_grad():
            self.run(request, stop)
        if not found:
            raise Refusal(NOTHING_TO_TRAIN)
        return found[0]

    def _is_stale(self) -> bool:
        return any((x := ref()) is not None and _unguarded(x) != seen for ref, seen in self._watched.values())

    def _start_afresh(self) -> None:
        """Dynamo keeps traces with a function's code and globals, so each wrapper has a copy of both."""
        torch.compiler.allow_in_graph(the_loss)
        for function in (is_capturing, logging.getLogger):
            torch.compiler.assume_constant_result(function)
        entry = FunctionType(_entry.__code__.replace(co_name=self._name), dict(globals()))
        self._traces, self._watched, whole = 0, {}, weakref.proxy(self)

        def backend(module: fx.GraphModule, args: Sequence[Any]) -> Callable[..., Any]:
            source, (read, whole.has_effects) = Source(module, args, _running.request), captured_objects()
            whole._watched |= {id(x): (weakref.ref(x), y) for x in read if (y := _unguarded(x)) is not None}
            whole._traces += 1
            return lambda *inputs: _running.on_graph(source, *inputs)

        self._compiled = torch.compile(entry, backend=backend, fullgraph=True, dynamic=self._dynamic)
        # Its cache is hidden from the garbage collector, so it is emptied when its owner goes.
        weakref.finalize(self._compiled, forget_traces, entry).atexit = False


def _dispatching_by(modes: Sequence[Any]) -> AbstractContextManager[None]:
    """Dynamo does not capture under a caller's mode, such as a counter of flops. That sees the plan run."""
    return Modes.now()._replace(dispatch=modes).in_force()


def _unguarded(x: Any) -> Any:
    """What the code may have read of an object, and Dynamo would not see change."""
    if isinstance(x, torch.nn.Module):
        return type(x).forward, len(vars(x))
    if isinstance(x, random.Random):
        return x.getstate()
    if isinstance(x, ModuleType) and not x.__name__.startswith("torch"):
        return len(vars(x))  # for an attribute that was missing
    if type(x) is OrderedDict:  # as the hooks for all modules are
        return list(x)
    return os.environ.copy() if x is os.environ else None
