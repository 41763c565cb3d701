"""Keeping a traced program for each kind of call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from remat_opt._support.units import parse_budget
from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.frontends.planner import AUTO, LEAST, Planner
from remat_opt.torch.planning import logger, plan_graph, showing
from remat_opt.torch.settings import Settings
from remat_opt.torch.traced.call import Call
from remat_opt.torch.traced.capture import Joint, capture
from remat_opt.torch.traced.effects import capture_guarded
from remat_opt.torch.traced.guards import Guards
from remat_opt.torch.traced.lowering import Lowered, lower
from remat_opt.torch.traced.overlap import require_apart
from remat_opt.torch.traced.overruns import kept_gradients, warn_of_overrun
from remat_opt.torch.traced.program import Program
from remat_opt.torch.traced.recording import is_recording
from remat_opt.torch.traced.step import Observer
from remat_opt.torch.traced.watch import Change

_MOST_PROGRAMS = 32


def trace_step(
    model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], settings: Settings
) -> Graph:
    call = Call(model, model, args, kwargs, settings.device)
    with showing(f"tracing and measuring {type(model).__name__}"):
        return _lower(capture_guarded(call, loss_only=settings.loss_only).joint, call, settings).graph


@dataclass(eq=False)
class _Trace:
    key: tuple[Any, ...] | None
    program: Program
    guards: Guards | None
    changes: list[Change]  # to the Python state, which the step that it stands for would make
    forward: Callable[..., Any]  # held, since the key has only its identity
    modules: list[torch.nn.Module]


class TracedExecutor:
    """Runs `forward(*args, **kwargs)`, which uses the parameters and buffers of `model`, by a trace.

    `guarded=False` is for a graph that Dynamo hands over, and guards itself.
    """

    def __init__(self, planner: Planner, settings: Settings, *, guarded: bool = True) -> None:
        self._planner, self._settings, self._guarded = planner, settings, guarded
        self._traces: list[_Trace] = []  # the latest used comes last

    @property
    def plan(self) -> Result | None:
        return self._traces[-1].program.plan if self._traces else None

    @property
    def graph(self) -> Graph | None:
        return self._traces[-1].program.lowered.graph if self._traces else None

    def prepare(
        self,
        model: torch.nn.Module,
        forward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        """Trace and plan, and change nothing."""
        self._trace_for(Call(model, forward, args, kwargs, self._settings.device))

    def run(
        self,
        model: torch.nn.Module,
        forward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        if is_recording():  # it is part of a step that is being traced
            return forward(*args, **kwargs)
        call = Call(model, forward, args, kwargs, self._settings.device)
        if not any(tensor.requires_grad for tensor in call.tensors):
            return forward(*args, **kwargs)
        trace = self._trace_for(call)
        self._check_room(call, trace.program)
        result = trace.program(call.tensors)
        for change in trace.changes:
            change.make()
        if trace.changes:  # they hold objects that now belong to the model, so they serve once
            trace.key = None
        return result

    def _check_room(self, call: Call, program: Program) -> None:
        """A share, or "min", is of one step alone. Bytes are for all that is alive."""
        budget = self._planner.budget
        if budget is None or budget in (AUTO, LEAST) or not isinstance(parse_budget(budget), int):
            return
        program.is_strict = True
        if not self._settings.accumulate_gradients:
            warn_of_overrun(
                program.plan,
                kept_gradients(call),
                "Gradients kept from an earlier step",
                "Pass accumulate_gradients=True",
            )
        waiting = sum(run.bytes for trace in self._traces for run in trace.program.runs)
        warn_of_overrun(program.plan, waiting, "An earlier forward pass", "Wrap a module that runs both")

    def _trace_for(self, call: Call) -> _Trace:
        key = call.key()
        trace = self._known(key) or self._trace(call, key)
        require_apart(call, trace.program.joint, trace.program.constants.values())
        self._traces = [*(other for other in self._traces if other is not trace), trace][-_MOST_PROGRAMS:]
        return trace

    def _known(self, key: tuple[Any, ...]) -> _Trace | None:
        reasons = []
        for trace in reversed(self._traces):
            if trace.key == key:
                if (reason := trace.guards and trace.guards.broken()) is None:
                    return trace
                reasons.append(reason)
        if reasons:
            logger.info("Tracing again, since %s has changed", reasons[0])
        return None

    def _trace(self, call: Call, key: tuple[Any, ...]) -> _Trace:
        planner, settings = self._planner, self._settings
        guards: Guards | None = None
        changes: list[Change] = []
        with showing(f"tracing and measuring {type(call.model).__name__}"):
            if self._guarded:
                joint, guards, changes = capture_guarded(call, loss_only=settings.loss_only)
            else:
                joint = capture(call, Observer(), loss_only=settings.loss_only)
            lowered = _lower(joint, call, settings, pages=planner.pages, reorders=planner.reorders)
        plan = self._plan(call, lowered.graph)
        program = Program(joint, lowered, plan, call.device, settings.page_directory)
        modules = [module for _, module in call.modules]
        # An older trace would keep a removed layer, and its weights, alive.
        present = set(map(id, modules))
        self._traces = [trace for trace in self._traces if present.issuperset(map(id, trace.modules))]
        return _Trace(key, program, guards, changes, call.forward, modules)

    def _plan(self, call: Call, graph: Graph) -> Result:
        """A changed number, such as a scale, leaves the graph as it was, and needs no new plan."""
        if self._planner.saved is None and self._planner.budget != AUTO:
            for trace in reversed(self._traces):
                if trace.program.lowered.graph.fingerprint == graph.fingerprint:
                    return replace(trace.program.plan)
        return plan_graph(self._planner, graph, call.device, resident=sum(x.nbytes for x in call.tensors))


def _lower(
    joint: Joint, call: Call, settings: Settings, *, pages: bool = False, reorders: bool = False
) -> Lowered:
    has_values = not any(x.is_meta or is_fake(x) for x in call.tensors)
    trained = sum(x.nbytes for x in call.tensors[: call.parameters] if x.requires_grad)
    measured = has_values if settings.costs is None else settings.costs == "measure"
    reserve = settings.reserved_bytes(trained)
    return lower(joint, call, measured=measured, reserve=reserve, pages=pages, reorders=reorders)
