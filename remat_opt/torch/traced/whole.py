"""Having Dynamo capture a model's call as one graph. It guards that graph, and replays the code's side effects."""

import threading
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from types import FunctionType
from typing import Any

import torch
from torch import fx

from remat_opt.torch.generators import Seeds
from remat_opt.torch.private.compilers import dynamo_settings, forget_traces, refusal_in
from remat_opt.torch.tensors import resident_bytes, tensors_in
from remat_opt.torch.traced.call import Call, Source, the_loss
from remat_opt.torch.traced.origins import Site
from remat_opt.torch.traced.step import nothing_to_train, untraceable

_MOST_TRACES = 32
_numbers = count()


class _Running(threading.local):
    on_graph: Callable[[Source, Sequence[Any]], Any] | None = None


_running = _Running()


class _Stop(BaseException):
    """Ends a call at its graph, before any of its effects."""


def is_capturing() -> bool:
    """A wrapped part of the model then belongs to the outer graph."""
    return _running.on_graph is not None


def _entry(forward: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    returned = forward(*args, **kwargs)
    if isinstance(returned, dict) and isinstance(returned.get("loss"), torch.Tensor):
        the_loss(returned["loss"])
    return returned


class Whole:
    """With `lengths_vary`, an axis whose length has changed becomes symbolic."""

    def __init__(
        self, stands_for: torch.device | str | None, *, lengths_vary: bool, allows_recurrent: bool = True
    ) -> None:
        self._stands_for, self._lengths_vary, self._allows_recurrent = (
            stands_for,
            lengths_vary,
            allows_recurrent,
        )
        self._entry: Any = None
        self._compiled: Any = None
        self._traces: list[None] = []

    def run(
        self,
        model: torch.nn.Module,
        forward: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        run: Callable[[Call], Any],
    ) -> Any:
        """`run` stands in for the graph."""

        def on_graph(source: Source, inputs: Sequence[Any]) -> Any:
            source.name, call = type(model).__name__, Call(source, inputs, self._stands_for)
            read = set(map(id, call.tensors))
            unread = {
                id(x): x
                for x in (*model.parameters(), *model.buffers(), *tensors_in((args, kwargs)))
                if id(x) not in read
            }
            call.others = sum(
                x.nbytes if x.is_meta else resident_bytes(x, call.device) for x in unread.values()
            )
            return run(call) if call.is_trained else source.module(*call.args)

        before, _running.on_graph = _running.on_graph, on_graph
        try:
            with dynamo_settings(most_traces=2 * _MOST_TRACES, allows_recurrent=self._allows_recurrent):
                return self._compile()(forward, args, kwargs)
        except Exception as error:
            if (refusal := refusal_in(error)) is None:
                raise
            raise untraceable(Site("", refusal[1] or Site().line), refusal[0]) from error
        finally:
            _running.on_graph = before

    def inspect(
        self,
        model: torch.nn.Module,
        forward: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        look: Callable[[Call], Any],
    ) -> Any:
        """What `look` makes of the call of the graph. The model stays as it was."""
        found = []

        def stop(call: Call) -> None:
            found.append(look(call))
            raise _Stop

        try:
            with Seeds(torch.device("cpu"), everything=True).replayed(), torch.enable_grad():
                self.run(model, forward, args, kwargs, stop)
        except _Stop:
            return found[0]
        raise nothing_to_train()

    def _compile(self) -> Any:
        """Dynamo keeps traces with a function's code, so each wrapper has a copy, and clears it when it is full."""
        if self._entry is None:
            torch.compiler.allow_in_graph(the_loss)
            torch.compiler.assume_constant_result(is_capturing)
            self._entry = FunctionType(_entry.__code__.replace(co_name=f"step_{next(_numbers)}"), globals())
            traces = self._traces

            def backend(module: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
                source = Source(module)
                traces.append(None)
                return lambda *inputs: _running.on_graph(source, inputs)  # type: ignore[misc]

            self._compiled = torch.compile(
                self._entry, backend=backend, fullgraph=True, dynamic=None if self._lengths_vary else False
            )
        elif len(self._traces) >= _MOST_TRACES:
            self._traces.clear()
            forget_traces(self._entry)
        return self._compiled
