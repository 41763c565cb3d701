"""Keeping a traced program for each kind of call."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from remat_opt.frontend import Planner
from remat_opt.graph import Graph
from remat_opt.result import Result
from remat_opt.torch.planning import plan_graph, showing
from remat_opt.torch.settings import Settings
from remat_opt.torch.traced.call import Call
from remat_opt.torch.traced.capture import Joint, capture
from remat_opt.torch.traced.lowering import Lowered, lower
from remat_opt.torch.traced.program import Program

_MOST_PROGRAMS = 32


def trace_step(
    model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], settings: Settings
) -> Graph:
    return _trace(Call(model, model, args, kwargs), settings)[1].graph


class TracedExecutor:
    """Runs `forward(*args, **kwargs)`, which uses the parameters and buffers of `model`, by a trace.

    `guarded=False` is for a graph that Dynamo hands over, and guards itself.
    """

    def __init__(self, planner: Planner, settings: Settings, *, guarded: bool = True) -> None:
        self._planner, self._settings, self._guarded = planner, settings, guarded
        self._programs: dict[Hashable, Program] = {}

    @property
    def plan(self) -> Result | None:
        return next((program.plan for program in reversed(self._programs.values())), None)

    @property
    def graph(self) -> Graph | None:
        return next((program.lowered.graph for program in reversed(self._programs.values())), None)

    def prepare(
        self,
        model: torch.nn.Module,
        forward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        """Trace and plan, and change nothing."""
        self._program_for(Call(model, forward, args, kwargs))

    def run(
        self,
        model: torch.nn.Module,
        forward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        call = Call(model, forward, args, kwargs)
        if not any(tensor.requires_grad for tensor in call.tensors):
            return forward(*args, **kwargs)
        return self._program_for(call)(call.tensors)

    def _program_for(self, call: Call) -> Program:
        key, planner = call.key(), self._planner
        program = self._programs.pop(key, None)
        if program is None:
            joint, lowered = _trace(call, self._settings, pages=planner.pages, reorders=planner.reorders)
            plan = plan_graph(
                planner, lowered.graph, call.device, resident=sum(x.nbytes for x in call.tensors)
            )
            program = Program(joint, lowered, plan, call.device, self._settings.page_directory)
        self._programs[key] = program
        if len(self._programs) > _MOST_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        return program


def _trace(
    call: Call, settings: Settings, *, pages: bool = False, reorders: bool = False
) -> tuple[Joint, Lowered]:
    with showing(f"tracing and measuring {type(call.model).__name__}"):
        joint = capture(call, loss_only=settings.loss_only)
        has_values = not any(x.is_meta or is_fake(x) for x in call.tensors)
        trained = sum(x.nbytes for x in call.tensors[: call.parameters] if x.requires_grad)
        measured = has_values if settings.costs is None else settings.costs == "measure"
        reserve = settings.reserved_bytes(trained)
        return joint, lower(joint, call, measured=measured, reserve=reserve, pages=pages, reorders=reorders)
